"""`tokenplane status`: what is wrong, how each model is doing, and the engines."""

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from data_plane.contract.wording import FAULTY_STATES, counted
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.continuation import continuations
from tokenplane.cli.tables import (
    cell,
    local_time,
    natural,
    new_console,
    role_name,
    seconds_text,
    table,
)
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings
from tokenplane.v1.admin_pb2 import EngineStatus, GetFleetResponse
from tokenplane.v1.overview_pb2 import SEVERITY_ERROR, ModelStatus


async def status(config: Configuration, admin: Admin) -> None:
    fleet = await admin.engines()
    if config.get(OutputSettings).json:
        print_json(fleet)
        return
    console = new_console()
    console.print(summary(admin.address, fleet), *warnings(fleet), sep="\n")
    if fleet.models:
        console.print("", model_table(fleet.models), sep="\n")
    if fleet.engines:
        console.print("", engine_table(fleet.engines), "", *continuations(fleet.engines), sep="\n")
    elif not fleet.upstreams:
        console.print(cell(f"Add one: tokenplane attach URL --control-plane {admin.address}"))


def summary(address: str, fleet: GetFleetResponse) -> Text:
    where = f"on {len(fleet.replicas)} replicas" if len(fleet.replicas) > 1 else f"at {address}"
    lost = f", {len(fleet.lost):,} lost" if fleet.lost else ""
    ready = sum(engine.state == "ready" for engine in fleet.engines)
    totals = fleet.totals
    return cell(
        f"{counted(len(fleet.engines), 'engine')}, {ready:,} ready{lost}; "
        f"{totals.running:,} running, {totals.waiting:,} waiting, "
        f"{totals.requests:,} ended, {totals.failures:,} failed {where}"
    )


def engine_table(engines: Sequence[EngineStatus]) -> Table:
    """Columns that are empty for every engine are left out."""
    rows = [_row(engine) for engine in sorted(engines, key=lambda each: natural(each.profile.name))]
    headings = [heading for heading in rows[0] if any(row[heading].plain for row in rows)]
    cells = ([row[heading] for heading in headings] for row in rows)
    return table(headings, cells, numbers=("RANKS", "RUNNING", "TOKENS", "KV"), yielding="MODEL")


def model_table(models: Sequence[ModelStatus]) -> Table:
    """The last three columns are of the last five minutes."""
    headings = ("MODEL", "READY", "RUNNING", "WAITING", "KV", "TOKENS/S", "HITS", "FIRST TOKEN")
    return table(headings, map(_model_row, models), numbers=headings[1:], yielding="MODEL")


def _model_row(model: ModelStatus) -> list[Text]:
    recent, is_short = model.recent, model.ready_engines < max(model.engines, 1)
    return [
        cell(model.name),
        cell(f"{model.ready_engines}/{model.engines}", "yellow" if is_short else ""),
        cell(f"{model.running:,}"),
        cell(f"{model.waiting:,}", "yellow" if model.waiting else ""),
        cell(f"{model.kv_usage:.0%}" if model.HasField("kv_usage") else "-"),
        cell(f"{recent.output_tokens / max(recent.seconds, 1):,.1f}"),
        cell(f"{recent.cached_tokens / recent.prompt_tokens:.0%}" if recent.prompt_tokens else "-"),
        cell(seconds_text(recent.first_token.p50) if recent.first_token.count else "-"),
    ]


def warnings(fleet: GetFleetResponse) -> Iterator[Text]:
    """One line for each problem that the control plane has diagnosed, errors first."""
    for problem in fleet.problems:
        time = f" at {local_time(problem.time)}" if problem.HasField("time") else ""
        detail = f": {problem.detail}" if problem.detail else ""
        colour = "red" if problem.severity == SEVERITY_ERROR else "yellow"
        yield cell(f"{problem.summary}{time}{detail}", colour)


def _row(engine: EngineStatus) -> dict[str, Text]:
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
