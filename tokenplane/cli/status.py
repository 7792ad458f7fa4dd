"""`tokenplane status`: the engines, and what is wrong with any of them."""

from collections.abc import Iterator, Sequence

from rich.table import Table
from rich.text import Text

from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.configuration import Configuration
from tokenplane.cli.settings import OutputSettings
from tokenplane.cli.tables import cell, counted, new_console, role_name, table
from tokenplane.v1.admin_pb2 import EngineStatus, ListEnginesResponse
from tokenplane.v1.profile_pb2 import ROLE_PREFILL

_FAULTY = ("unhealthy", "stalled", "tripped")


async def status(config: Configuration, admin: Admin) -> None:
    fleet = await admin.engines()
    if config.get(OutputSettings).json:
        print_json(fleet)
        return
    console = new_console()
    console.print(summary(admin.address, fleet))
    if fleet.engines:
        console.print("", engine_table(fleet.engines), *warnings(fleet.engines), sep="\n")
    else:
        console.print(cell(f"Add one: tokenplane attach URL --control-plane {admin.address}"))


def summary(address: str, fleet: ListEnginesResponse) -> Text:
    ready = sum(engine.state == "ready" for engine in fleet.engines)
    totals = fleet.totals
    return cell(
        f"{counted(len(fleet.engines), 'engine')}, {ready:,} ready; "
        f"{totals.running:,} running, {totals.waiting:,} waiting, "
        f"{totals.requests:,} ended, {totals.failures:,} failed at {address}"
    )


def engine_table(engines: Sequence[EngineStatus]) -> Table:
    """Columns that are empty for every engine are left out."""
    rows = [_row(engine) for engine in engines]
    headings = [heading for heading in rows[0] if any(row[heading].plain for row in rows)]
    cells = ([row[heading] for heading in headings] for row in rows)
    return table(headings, cells, numbers=("RANKS", "RUNNING", "TOKENS", "KV"), yielding="MODEL")


def warnings(engines: Sequence[EngineStatus]) -> Iterator[Text]:
    for engine in engines:
        name = engine.profile.name
        if engine.condition.trouble:
            yield cell(f"{name}: {engine.condition.trouble}", "red")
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
