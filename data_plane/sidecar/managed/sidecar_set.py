"""The sidecars of a list of upstreams that changes while they run.

An upstream that leaves the list is drained, but only once the new ones are up. So one can be
swapped for another without a moment in which neither serves.
"""

import asyncio
import contextlib
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from data_plane.sidecar.managed.resolved import ResolvedUpstream
from data_plane.sidecar.managed.sidecar import ManagedSidecar
from tokenplane.v1.upstream_pb2 import UpstreamStatus

# How long the old upstreams wait for new ones that do not come up.
_HAND_OVER_SECONDS = 3.0
_POLL_SECONDS = 0.05
# Two engines cannot have one name. So while the old one drains, its successor goes by this one.
_STAND_IN = "{}-next"


class SidecarSet:
    def __init__(
        self,
        new_engine: Callable[[ResolvedUpstream], ManagedSidecar],
        drain_seconds: Callable[[], float],
    ) -> None:
        self._new_engine, self._drain_seconds = new_engine, drain_seconds
        self._wanted: Mapping[str, ResolvedUpstream] = {}
        #: By name: those that stay, and those that are on their way out.
        self._staying: dict[str, ManagedSidecar] = {}
        self._leaving: dict[str, ManagedSidecar] = {}
        self._running: dict[ManagedSidecar, asyncio.Task[None]] = {}
        self._hand_overs: set[asyncio.Task[None]] = set()

    def statuses(self) -> list[UpstreamStatus]:
        return [engine.status() for engine in self._running]

    def change(self, wanted: Mapping[str, ResolvedUpstream]) -> None:
        self._wanted = wanted
        old = [
            x
            for name, x in self._staying.items()
            if name in wanted and not x.listing.can_become(wanted[name])
        ]
        self._retire(old)
        now = dict(self._under_a_free_name(listing) for listing in wanted.values())
        gone = [
            x
            for name, x in self._staying.items()
            if not (name in now and x.listing.can_become(now[name]))
        ]
        self._retire(gone)
        new = []
        for name, listing in now.items():
            if engine := self._staying.get(name):
                engine.configure(listing)
            elif name not in self._leaving:
                new.append(self._start(listing))
        if old or gone:
            self._hand_overs.add(task := asyncio.create_task(self._hand_over(old + gone, new)))
            task.add_done_callback(self._hand_overs.discard)

    async def settled(self, name: str) -> UpstreamStatus:
        """The status of a wanted upstream, once it is up or has had its time."""
        engine = self._staying.get(name) or self._staying.get(_STAND_IN.format(name))
        if engine is None:
            return UpstreamStatus(
                url=self._wanted[name].url, engine=name, state="down", reason="it is joining"
            )
        await _until_up([engine])
        return engine.status()

    async def drained(self, name: str) -> None:
        if (engine := self._leaving.get(name)) is not None:
            await asyncio.wait([self._running[engine]])

    async def close(self) -> None:
        self._wanted = {}
        for engine in self._running:
            engine.stop()
        await asyncio.gather(*self._running.values(), *self._hand_overs)

    def _under_a_free_name(self, listing: ResolvedUpstream) -> tuple[str, ResolvedUpstream]:
        if (name := listing.link.name) in self._leaving:
            name = _STAND_IN.format(name)
        return name, listing._replace(link=replace(listing.link, name=name))

    def _start(self, listing: ResolvedUpstream) -> ManagedSidecar:
        engine = self._staying[listing.link.name] = self._new_engine(listing)
        self._running[engine] = asyncio.create_task(self._run(engine))
        return engine

    async def _run(self, engine: ManagedSidecar) -> None:
        await engine.run()
        del self._running[engine]
        if self._leaving.pop(engine.listing.link.name, None) and self._wanted:
            self.change(self._wanted)

    def _retire(self, engines: list[ManagedSidecar]) -> None:
        for engine in engines:
            name = engine.listing.link.name
            self._leaving[name] = self._staying.pop(name)

    async def _hand_over(self, old: list[ManagedSidecar], new: list[ManagedSidecar]) -> None:
        await _until_up(new)
        for engine in old:
            engine.stop(self._drain_seconds())


async def _until_up(engines: list[ManagedSidecar]) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_HAND_OVER_SECONDS):
            while any(engine.status().state == "down" for engine in engines):
                await asyncio.sleep(_POLL_SECONDS)
