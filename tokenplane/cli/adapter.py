"""`tokenplane adapter load` and `unload`: manage LoRA adapters on a model's engines."""

from data_plane.contract.failure import StartupError
from data_plane.contract.wording import counted
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import (
    AdapterSettings,
    AdapterSourceSettings,
    ModelSettings,
    OutputSettings,
)
from tokenplane.v1 import admin_pb2


async def load(config: Configuration, admin: Admin) -> None:
    settings = config.get(AdapterSettings)
    request = admin_pb2.LoadAdapterRequest(
        name=settings.adapter,
        source=config.get(AdapterSourceSettings).source,
        model=config.get(ModelSettings).model,
        engines=settings.engine,
    )
    _report(config, await admin.call(admin.stub.LoadAdapter, request, timeout=None), "loaded")


async def unload(config: Configuration, admin: Admin) -> None:
    settings = config.get(AdapterSettings)
    request = admin_pb2.UnloadAdapterRequest(
        name=settings.adapter, model=config.get(ModelSettings).model, engines=settings.engine
    )
    _report(config, await admin.call(admin.stub.UnloadAdapter, request, timeout=None), "unloaded")


def _report(
    config: Configuration,
    reply: admin_pb2.LoadAdapterResponse | admin_pb2.UnloadAdapterResponse,
    verb: str,
) -> None:
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        for outcome in reply.outcomes:
            result = f"failed: {outcome.error.message}" if outcome.error.code else verb
            print(printable(f"{outcome.engine}: {result}"))
    if failed := sum(bool(outcome.error.code) for outcome in reply.outcomes):
        adapter, engines = config.get(AdapterSettings).adapter, len(reply.outcomes)
        raise StartupError(f"{adapter} was not {verb} on {failed} of {counted(engines, 'engine')}")
