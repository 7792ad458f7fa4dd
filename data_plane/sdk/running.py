"""The two ways for an engine author to run an engine."""

import asyncio
import atexit
import logging
import os
import signal
import sys
from typing import Any

import uvloop
from msgspec import Struct

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.runtime.log_stream import LogStream
from data_plane.runtime.options import options_of
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.engine import Engine
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings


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
    host = EngineHost(engine, link, Access(access), process)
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

    stream = LogStream()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", stream=stream)
    atexit.register(stream.drain)
    try:
        uvloop.run(main())
    except StartupError as problem:
        sys.exit(str(problem))


def _take(kind: type[Struct], given: dict[str, Any]) -> Any:
    values = {}
    for option in options_of(kind):
        if (value := given.pop(option.key, None)) is not None:
            several = option.repeats and isinstance(value, str)
            values[option.key] = option.convert(value.split() if several else value, option.key)
        # Compose files and shell scripts pass an unset variable on as an empty one.
        elif text := os.environ.get(option.variable):
            values[option.key] = option.from_variable(text)
    return kind(**values)
