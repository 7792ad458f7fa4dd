"""The two ways for an engine author to run an engine."""

import asyncio
import logging
import os
import signal
import sys
from typing import Any

import msgspec
import uvloop

from data_plane.sdk.engine import Engine
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.transport.channels import check_tls
from data_plane.transport.failure import StartupError
from data_plane.transport.settings import AccessSettings, ProcessSettings


async def serve(engine: Engine, stop: asyncio.Event | None = None, **settings: Any) -> None:
    """Keep an engine in the fleet, within a program's own event loop, until `stop` is set.

    The settings are the flags of `tokenplane engine` that any engine has, such as `control_plane`,
    `name`, `capacity` and `engine_secret`. Those not given are read from TOKENPLANE_* variables.
    """
    link = _take(LinkSettings, settings)
    access = _take(AccessSettings, settings)
    process = _take(ProcessSettings, settings)
    if settings:
        raise TypeError(f"unknown setting {next(iter(settings))!r}")
    check_tls(access)
    host = EngineHost(engine, link, access, process)
    stopping = asyncio.create_task((stop or asyncio.Event()).wait())
    stopping.add_done_callback(lambda _: host.stop())
    try:
        await host.run()
    finally:
        stopping.cancel()


def run(engine: Engine, **settings: Any) -> None:
    """Be a program's main: `serve` until SIGTERM or Ctrl-C, and exit if the fleet refuses."""

    async def main() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await serve(engine, stop, **settings)

    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    try:
        uvloop.run(main())
    except StartupError as problem:
        sys.exit(str(problem))


def _take(kind: type[Any], given: dict[str, Any]) -> Any:
    values = {}
    for field in msgspec.structs.fields(kind):
        # Compose files and shell scripts pass an unset variable on as an empty one.
        value = given.pop(field.name, os.environ.get(f"TOKENPLANE_{field.name.upper()}") or None)
        if value is not None:
            repeats = isinstance(field.default, tuple) and isinstance(value, str)
            values[field.name] = value.split() if repeats else value
    try:
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as problem:
        raise StartupError(f"bad setting: {problem}") from None
