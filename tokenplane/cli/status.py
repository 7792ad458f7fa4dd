"""`tokenplane status`: the fleet's problems, models and engines. `top` reuses its parts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from data_plane.contract.resume_capability import REGENERATE_ONLY, resume_capability_of
from data_plane.contract.wording import FAULTY_STATES, counted, seconds_text
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.batch_table import batch_table
from tokenplane.cli.tables import (
    cell,
    local_time,
    natural_key,
    new_console,
    role_name,
    table,
)
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings
from tokenplane.v1 import profile_pb2
from tokenplane.v1.admin_pb2 import EngineStatus, GetFleetResponse
from tokenplane.v1.overview_pb2 import SEVERITY_ERROR, ModelStatus, Problem

# The descriptions for engines that report a resume capability without a `reach_reason`.
_RESUME_CAPABILITIES: dict[int, str] = {
    REGENERATE_ONLY: "nothing: the engine does not declare it",
    profile_pb2.REACH_TEXT: "text: the engine declares it",
    profile_pb2.REACH_REASONING: "text and reasoning: the engine declares it",
    profile_pb2.REACH_BETWEEN_CALLS: "text, reasoning and tool calls: the engine declares it",
    profile_pb2.REACH_INSIDE_CALLS: "any answer, also inside a tool call: the engine declares it",
}


async def status(config: Configuration, admin: Admin) -> None:
    fleet = await admin.fleet()
    if config.get(OutputSettings).json:
        print_json(fleet)
        return
    console = new_console()
    console.print(summary(admin.address, fleet), *problem_lines(fleet), sep="\n")
    for change in (each for each in fleet.changes if not each.overridden):
        console.print(cell(f"Changed by RPC at {local_time(change.time)}: {change.summary}"))
    if fleet.models:
        console.print("", model_table(fleet.models), *period_lines(fleet), sep="\n")
    if (work := fleet.totals.background).running or work.waiting:
        console.print(
            cell(
                f"Background work uses {work.share:.0%} of the slots: {work.running:,} running, "
                f"{work.waiting:,} waiting, {counted(work.preemptions, 'preemption')} so far."
            )
        )
    if fleet.batches:
        console.print("", batch_table(fleet.batches), sep="\n")
    if fleet.engines:
        console.print("", engine_table(fleet.engines), "", *_resume_lines(fleet.engines), sep="\n")
    elif not fleet.upstreams:
        console.print(
            cell(f"To add an engine: tokenplane attach URL --control-plane {admin.address}")
        )


def summary(address: str, fleet: GetFleetResponse) -> Text:
    where = f"on {len(fleet.replicas)} replicas" if len(fleet.replicas) > 1 else f"at {address}"
    lost = f", {len(fleet.lost):,} lost" if fleet.lost else ""
    ready = sum(engine.state == "ready" for engine in fleet.engines)
    totals = fleet.totals
    return cell(
        f"{counted(len(fleet.engines), 'engine')}, {ready:,} ready{lost}; "
        f"{totals.running:,} running, {totals.waiting:,} waiting, "
        f"{totals.requests:,} finished, {totals.failures:,} failed {where}"
    )


def engine_table(engines: Sequence[EngineStatus]) -> Table:
    """Build the table of engines, without the columns that are empty for all of them."""
    rows = [
        _engine_row(engine)
        for engine in sorted(engines, key=lambda each: natural_key(each.profile.name))
    ]
    headings = [heading for heading in rows[0] if any(row[heading].plain for row in rows)]
    cells = ([row[heading] for heading in headings] for row in rows)
    return table(headings, cells, numeric=("RANKS", "RUNNING", "TOKENS", "KV"), wrapped="MODEL")


def model_table(models: Sequence[ModelStatus]) -> Table:
    """Build the table of models. The last three columns cover the last five minutes."""
    headings = ("MODEL", "READY", "RUNNING", "WAITING", "KV", "TOKENS/S", "HIT RATE", "TTFT")
    return table(headings, map(_model_row, models), numeric=headings[1:], wrapped="MODEL")


def _model_row(model: ModelStatus) -> list[Text]:
    recent, is_degraded = model.recent, model.ready_engines < max(model.engines, 1)
    return [
        cell(model.name),
        cell(f"{model.ready_engines}/{model.engines}", "yellow" if is_degraded else ""),
        cell(f"{model.running:,}"),
        cell(f"{model.waiting:,}", "yellow" if model.waiting else ""),
        cell(f"{model.kv_usage:.0%}" if model.HasField("kv_usage") else "-"),
        cell(f"{recent.output_tokens / max(recent.seconds, 1):,.1f}"),
        cell(f"{recent.cached_tokens / recent.prompt_tokens:.0%}" if recent.prompt_tokens else "-"),
        cell(seconds_text(recent.first_token.p50) if recent.first_token.count else "-"),
    ]


def problem_lines(fleet: GetFleetResponse) -> Iterator[Text]:
    """One line for each problem that the control plane has diagnosed, in its order."""
    for problem in fleet.problems:
        yield cell(_sentence(problem), "red" if problem.severity == SEVERITY_ERROR else "yellow")


def period_lines(fleet: GetFleetResponse) -> Iterator[Text]:
    """State the period of the model table's rates, and whether requests are missing from them."""
    seconds = fleet.recent.seconds
    period = f"{seconds:.0f} s" if seconds < 120 else f"{seconds // 60:.0f} minutes"
    yield cell(f"Rates and TTFT cover the last {period}.", "dim")
    if fleet.HasField("partial"):
        yield cell(f"{_sentence(fleet.partial)}.", "dim")


def _sentence(problem: Problem) -> str:
    time = f" at {local_time(problem.time)}" if problem.HasField("time") else ""
    return f"{problem.summary}{time}{': ' if problem.detail else ''}{problem.detail}"


def _resume_lines(engines: Sequence[EngineStatus]) -> Iterator[Text]:
    """Describe which interrupted answers the engines can continue, one line per capability."""
    groups = defaultdict[str, list[str]](list)
    for engine in sorted(engines, key=lambda each: natural_key(each.profile.name)):
        abilities = engine.profile.abilities
        level = min(resume_capability_of(abilities), profile_pb2.REACH_INSIDE_CALLS)
        groups[abilities.reach_reason or _RESUME_CAPABILITIES[level]].append(engine.profile.name)
    for description, names in groups.items():
        yield cell(f"{', '.join(names)} can continue {description}")


def _engine_row(engine: EngineStatus) -> dict[str, Text]:
    profile = engine.profile
    models = [model.name for model in profile.models]
    more = f",+{len(models) - 1}" if len(models) > 1 else ""
    running = engine.leases + engine.elsewhere.attempts
    is_faulty = engine.state in FAULTY_STATES
    colour = "green" if engine.state == "ready" else "red" if is_faulty else "yellow"
    return {
        "ENGINE": cell(profile.name),
        "STATE": cell(engine.state, colour),
        "ROLE": cell(role_name(profile.role)),
        "KIND": cell(profile.kind),
        "MODEL": cell("".join(models[:1]) + more),
        "WEIGHTS": cell(profile.weights_version),
        "GROUP": cell(profile.kv_group),
        "RANKS": cell(profile.ranks if profile.ranks > 1 else ""),
        "RUNNING": cell(f"{running}/{profile.capacity}" if profile.capacity else running),
        "TOKENS": cell(f"{engine.active_tokens:,}"),
        "KV": cell(f"{engine.load.kv_usage:.0%}" if engine.load.HasField("kv_usage") else ""),
    }
