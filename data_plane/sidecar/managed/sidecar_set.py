"""Keeps a set of running sidecars in step with a changing list of upstreams.

A removed upstream starts draining only after the added ones are up. One upstream can therefore
replace another with no gap in service.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from data_plane.sidecar.managed.resolved import ResolvedUpstream
from data_plane.sidecar.managed.sidecar import ManagedSidecar
from tokenplane.v1.upstream_pb2 import UpstreamStatus

# How long draining is delayed for new upstreams that do not come up.
_STARTUP_SECONDS = 3.0
_POLL_SECONDS = 0.05
# Engine names are unique, so a replacement uses this name while its predecessor drains.
_TEMPORARY_NAME = "{}-next"


class SidecarSet:
    def __init__(
        self,
        new_engine: Callable[[ResolvedUpstream], ManagedSidecar],
        drain_seconds: Callable[[], float],
    ) -> None:
        self._new_engine, self._drain_seconds = new_engine, drain_seconds
        self._wanted: Mapping[str, ResolvedUpstream] = {}
        #: By name: the sidecars that are wanted, and those that are being removed.
        self._active: dict[str, ManagedSidecar] = {}
        self._draining: dict[str, ManagedSidecar] = {}
        self._running: dict[ManagedSidecar, asyncio.Task[None]] = {}
        self._replacements: set[asyncio.Task[None]] = set()

    def statuses(self) -> list[UpstreamStatus]:
        return [engine.status() for engine in self._running]

    def change(self, wanted: Mapping[str, ResolvedUpstream]) -> None:
        """Start, reconfigure and drain sidecars to match `wanted`, whose keys are engine names."""
        self._wanted = wanted
        old = [
            x
            for name, x in self._active.items()
            if name in wanted and not x.upstream.can_become(wanted[name])
        ]
        self._retire(old)
        now = dict(self._under_a_free_name(upstream) for upstream in wanted.values())
        gone = [
            x
            for name, x in self._active.items()
            if not (name in now and x.upstream.can_become(now[name]))
        ]
        self._retire(gone)
        new = []
        for name, upstream in now.items():
            if engine := self._active.get(name):
                engine.configure(upstream)
            elif name not in self._draining:
                new.append(self._start(upstream))
        if old or gone:
            self._replacements.add(task := asyncio.create_task(self._replace(old + gone, new)))
            task.add_done_callback(self._replacements.discard)

    async def settled(self, name: str) -> UpstreamStatus:
        """Wait a few seconds at most for a wanted upstream to come up, and return its status."""
        engine = self._active.get(name) or self._active.get(_TEMPORARY_NAME.format(name))
        if engine is None:
            return UpstreamStatus(
                url=self._wanted[name].url, engine=name, state="down", reason="it is joining"
            )
        await _until_up([engine])
        return engine.status()

    async def drained(self, name: str) -> None:
        if (engine := self._draining.get(name)) is not None:
            await asyncio.wait([self._running[engine]])

    async def close(self) -> None:
        self._wanted = {}
        for engine in self._running:
            engine.stop()
        await asyncio.gather(*self._running.values(), *self._replacements)

    def _under_a_free_name(self, upstream: ResolvedUpstream) -> tuple[str, ResolvedUpstream]:
        if (name := upstream.link.name) in self._draining:
            name = _TEMPORARY_NAME.format(name)
        return name, upstream._replace(link=replace(upstream.link, name=name))

    def _start(self, upstream: ResolvedUpstream) -> ManagedSidecar:
        engine = self._active[upstream.link.name] = self._new_engine(upstream)
        self._running[engine] = asyncio.create_task(self._run(engine))
        return engine

    async def _run(self, engine: ManagedSidecar) -> None:
        await engine.run()
        del self._running[engine]
        if self._draining.pop(engine.upstream.link.name, None) and self._wanted:
            self.change(self._wanted)

    def _retire(self, engines: list[ManagedSidecar]) -> None:
        for engine in engines:
            name = engine.upstream.link.name
            self._draining[name] = self._active.pop(name)

    async def _replace(self, old: list[ManagedSidecar], new: list[ManagedSidecar]) -> None:
        await _until_up(new)
        for engine in old:
            engine.stop(self._drain_seconds())


async def _until_up(engines: list[ManagedSidecar]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_STARTUP_SECONDS):
            while any(engine.status().state == "down" for engine in engines):
                await asyncio.sleep(_POLL_SECONDS)
