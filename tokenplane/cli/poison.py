"""`tokenplane poison list` and `clear`: requests that are rejected for crashing engines."""

from data_plane.contract.wording import counted
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, PoisonSettings
from tokenplane.v1.admin_pb2 import ClearPoisonRequest, ListPoisonRequest


async def show(config: Configuration, admin: Admin) -> None:
    reply = await admin.call(admin.stub.ListPoison, ListPoisonRequest())
    if config.get(OutputSettings).json:
        print_json(reply)
        return
    if not reply.requests:
        print("There are no poison requests.")
    for entry in reply.requests:
        facts = f"crashed {', '.join(entry.engines)}, {entry.age.seconds:,} s ago"
        print(printable(f"{entry.hash}  {entry.model}  {facts}"))


async def clear(config: Configuration, admin: Admin) -> None:
    settings = config.get(PoisonSettings)
    if settings.all == bool(settings.hash):
        raise UsageError("give either the hashes that `tokenplane poison list` shows, or --all")
    request = ClearPoisonRequest(hashes=settings.hash, all=settings.all)
    reply = await admin.call(admin.stub.ClearPoison, request)
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print(f"{counted(reply.cleared, 'request')} cleared")
