"""`tokenplane status`: what is wrong, how each model is doing, and the engines."""

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.continuation import continuations
from tokenplane.cli.tables import (
    WAITS,
    cell,
    counted,
    local_time,
    natural,
    new_console,
    role_name,
    seconds_text,
    table,
)
from tokenplane.cli.weights import differing_weights
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings
from tokenplane.v1.admin_pb2 import EngineStatus, GetFleetResponse
from tokenplane.v1.overview_pb2 import ModelStatus
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

_FAULTY = ("unhealthy", "stalled", "tripped")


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
    for missed in fleet.missed:
        yield cell(f"the replica {missed.replica} is left out: {missed.error}", "red")
    for replica in fleet.replicas:
        if replica.store_error:
            yield cell(f"{replica.name} cannot use the store: {replica.store_error}", "red")
    for problem in fleet.config_problems:
        if error := problem.state.error:
            yield cell(f"{problem.process} keeps its earlier settings: {error}", "red")
        if keys := problem.state.needs_restart:
            yield cell(f"{problem.process} needs a restart for {', '.join(keys)}", "yellow")
    for model in fleet.models:
        for wait in model.waits:
            lack = WAITS.get(wait.reason, "their turn")
            yield cell(
                f"{model.name} has {counted(wait.requests, 'request')} waiting for {lack}", "yellow"
            )
        for cause, count in sorted(model.recent.relayed.items()):
            yield cell(
                f"{model.name} relayed {counted(count, 'request')} in the last 5 minutes because "
                f"of {cause}: a relayed answer does not survive an engine failure",
                "yellow",
            )
    for message in differing_weights(fleet.engines):
        yield cell(message, "yellow")
    for lost in reversed(fleet.lost):
        yield cell(f"{lost.name} was lost at {local_time(lost.time)}: {lost.cause}", "red")
    down = [each for each in fleet.upstreams if each.state == "down"]
    for url, reason in dict.fromkeys((each.url, each.reason) for each in down):
        yield cell(f"the upstream {url} is down: {reason}", "red")
    for engine in fleet.engines:
        name = engine.profile.name
        if engine.condition.trouble and all(each.engine != name for each in down):
            yield cell(f"{name}: {engine.condition.trouble}", "red")
        if engine.condition.drained and engine.condition.drain_reason:
            yield cell(f"{name} is drained: {engine.condition.drain_reason}", "yellow")
        if engine.without_partner:
            wanted = "decode" if engine.profile.role == ROLE_PREFILL else "prefill"
            yield cell(
                f"{name} has no partner: no {wanted} engine shares its model, weights version, "
                "--kv-group and a transfer method",
                "yellow",
            )


def _row(engine: EngineStatus) -> dict[str, Text]:
    profile = engine.profile
    models = [model.name for model in profile.models]
    more = f",+{len(models) - 1}" if len(models) > 1 else ""
    running = engine.leases + engine.elsewhere.attempts
    colour = {"ready": "green"}.get(engine.state, "red" if engine.state in _FAULTY else "yellow")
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
