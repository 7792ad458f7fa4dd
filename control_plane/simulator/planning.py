"""Capacity planning by repeated replays: the fleet size, and the best prefill/decode split."""

from collections.abc import Callable

from control_plane.simulator.report import FleetSize, Result, Summary
from control_plane.simulator.settings import MAX_ENGINES, SimulateSettings

Run = Callable[[FleetSize], Result]

# If doubling the fleet improves latency by less than this fraction, latency is bounded by prompt
# length and more engines will not help.
_MIN_GAIN = 0.02


def fleet_of(settings: SimulateSettings) -> FleetSize:
    mixed = settings.engines
    if mixed is None:
        mixed = 0 if settings.prefill else 8
    return FleetSize(mixed, settings.prefill, settings.decode)


def shortfall(summary: Summary, settings: SimulateSettings) -> float:
    """The worst ratio of a latency to its goal: at most 1 if the goals are met."""
    goals = (
        (summary.first_token, settings.goal_first_token),
        (summary.per_token, settings.goal_per_token),
    )
    ratios = [getattr(latency, settings.goal_statistic) / goal for latency, goal in goals if goal]
    return float(max(ratios, default=0))


def fewest_engines(run: Run, settings: SimulateSettings) -> FleetSize | None:
    """The smallest fleet with the given mix of roles that meets the goals, or None.

    The search doubles the fleet and then bisects, assuming that more engines are never slower.
    """
    mix = fleet_of(settings)

    def scaled(size: int) -> FleetSize:
        prefill, decode = (-(-size * count // mix.engines) for count in (mix.prefill, mix.decode))
        if mix.mixed:
            return FleetSize(max(size - prefill - decode, 1), prefill, decode)
        prefill = min(prefill, size - 1)
        return FleetSize(0, prefill, size - prefill)

    too_few, enough, before = (0 if mix.mixed else 1), mix.engines, float("inf")
    while (missed := shortfall(run(scaled(enough)).summary, settings)) > 1:
        # Doubling may not help a saturated fleet either, so only a large fleet counts as having
        # reached a plateau.
        if enough >= MAX_ENGINES or (enough >= 64 and missed > before * (1 - _MIN_GAIN)):
            return None
        too_few, enough, before = enough, min(2 * enough, MAX_ENGINES), missed
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if shortfall(run(scaled(middle)).summary, settings) > 1:
            too_few = middle
        else:
            enough = middle
    return scaled(enough)


def best_split(run: Run, settings: SimulateSettings) -> FleetSize:
    """Compare an all-mixed fleet with every prefill/decode split of the same size.

    The fleet closest to the goals wins. Ties go to the lowest mean request duration.
    """
    size = fleet_of(settings).engines
    fleets = [
        FleetSize(size),
        *(FleetSize(0, prefill, size - prefill) for prefill in range(1, size)),
    ]
    summaries = [run(fleet).summary for fleet in fleets]
    return min(summaries, key=lambda s: (max(shortfall(s, settings), 1), s.whole.mean)).fleet
