"""`tokenplane drain`, `pause` and `resume`: take engines or a model out of service, and back."""

import asyncio
from collections.abc import Iterable

from data_plane.contract.wording import counted
from data_plane.runtime.options import UsageError, suggestion
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json, raise_for_failures
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import DrainSettings, ModelSettings, OutputSettings, ResumeSettings
from tokenplane.v1 import admin_pb2


async def drain(config: Configuration, admin: Admin) -> None:
    settings = config.get(DrainSettings)
    await _check_names(admin, settings.engine)
    # Drain them concurrently. Otherwise the later ones would get new work during the first wait.
    requests = [
        admin_pb2.DrainEngineRequest(name=name, wait=settings.wait, reason=settings.reason)
        for name in settings.engine
    ]
    for reply in await asyncio.gather(
        *(admin.call(admin.stub.DrainEngine, request, timeout=None) for request in requests)
    ):
        running = counted(reply.engine.leases + reply.engine.elsewhere.attempts, "request")
        _report(config, reply, f"{reply.engine.profile.name} is drained, with {running} running")


async def pause(config: Configuration, admin: Admin) -> None:
    request = admin_pb2.PauseModelRequest(model=config.get(ModelSettings).model)
    reply = await admin.call(admin.stub.PauseModel, request, timeout=None)
    paused = counted(sum(not one.error.code for one in reply.outcomes), "engine")
    _report(config, reply, f"Paused {paused}. Requests wait until `tokenplane resume`.")
    raise_for_failures(reply.outcomes)


async def resume(config: Configuration, admin: Admin) -> None:
    settings = config.get(ResumeSettings)
    if not settings.engine:
        await _resume_model(config, admin, settings.weights_version)
        return
    await _check_names(admin, settings.engine)
    for name in settings.engine:
        reply = await admin.call(admin.stub.ResumeEngine, admin_pb2.ResumeEngineRequest(name=name))
        _report(config, reply, f"{name} is {reply.engine.state}")


async def _resume_model(config: Configuration, admin: Admin, version: str | None) -> None:
    model = config.get(ModelSettings).model
    engines = (await admin.fleet(model)).engines
    if engines and not any(engine.condition.paused for engine in engines):
        drained = [engine.profile.name for engine in engines if engine.condition.drained]
        if drained:
            raise UsageError(
                f"nothing is paused; to end a drain, run: tokenplane resume {drained[0]}"
            )
    request = admin_pb2.ResumeModelRequest(model=model, weights_version=version)
    reply = await admin.call(admin.stub.ResumeModel, request, timeout=None)
    resumed = counted(sum(not one.error.code for one in reply.outcomes), "engine")
    _report(config, reply, f"Resumed {resumed}{f' with weights {version}' if version else ''}.")
    raise_for_failures(reply.outcomes)


async def _check_names(admin: Admin, names: Iterable[str]) -> None:
    known = {engine.profile.name for engine in (await admin.fleet()).engines}
    for name in names:
        if name not in known:
            hint = suggestion(name, known) or "; tokenplane status lists them"
            raise UsageError(f"no engine is named {name!r}{hint}")


def _report(config: Configuration, reply: object, line: str) -> None:
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print(printable(line))
