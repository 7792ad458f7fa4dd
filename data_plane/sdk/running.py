"""The SDK's entry points: `serve` inside an existing event loop, and `run` as a program's main."""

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
    """Run an engine in the caller's event loop until `stop` is set.

    `settings` are the generic flags of `tokenplane engine`, such as `control_plane`, `name`,
    `capacity` and `engine_secret`. Omitted ones are read from TOKENPLANE_* environment variables.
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
    """Run `serve` until SIGTERM or Ctrl-C. Exits the process if the engine is rejected."""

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
        # Ignore empty variables, which is how Compose files and shell scripts pass unset ones.
        elif text := os.environ.get(option.variable):
            values[option.key] = option.from_variable(text)
    return kind(**values)
