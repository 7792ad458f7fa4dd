"""Shapes: the deployment topologies that put a router between the load and the engines."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

import aiohttp

from benchmarks.peers import PEERS, RUST_ROUTERS, start_peer
from benchmarks.processes import HOST, BenchmarkError, Process, Processes, free_port

#: Tokenplane's shapes. All but the last two front the same HTTP engine as the peers.
OURS = ("attach", "upstream", "facade", "sdk", "workers")
#: What the further kinds of token and request are measured on.
WITH_RUST = ("upstream", "attach", *RUST_ROUTERS)
#: "direct" is the HTTP engine with no router.
SHAPES = (*OURS, *PEERS, "direct")
WORKERS = 2
ENGINES_BEHIND_WORKERS = 8


@dataclass(frozen=True)
class Cores:
    """None leaves the choice to the system."""

    router: int | None = None
    load: int | None = None

    @classmethod
    def pick(cls) -> Self:
        allowed = sorted(os.sched_getaffinity(0))
        if len(allowed) < 2:
            raise BenchmarkError("two cores are needed: one for the router, one for the load")
        return cls(allowed[0], allowed[-1])


@dataclass
class Shape:
    """A running router. "router" is all that runs on the router's core."""

    port: int
    parts: dict[str, Process]
    #: Seconds of CPU so far, by part.
    meters: dict[str, Callable[[], float]] = field(init=False)

    def __post_init__(self) -> None:
        self.meters = {name: process.cpu for name, process in self.parts.items()}

    def cpu(self) -> dict[str, float]:
        return {name: meter() for name, meter in self.meters.items()}

    def cost(self, before: dict[str, float], units: int) -> dict[str, float]:
        """Microseconds of CPU for each unit of work since `before` was read from `cpu`."""
        spent = {name: now - before[name] for name, now in self.cpu().items()}
        if "sidecar" in spent:
            spent["together"] = spent["router"] + spent["sidecar"]
        return {f"{name} µs": 1e6 * seconds / max(units, 1) for name, seconds in spent.items()}


@dataclass(frozen=True)
class Served:
    """A `tokenplane serve` and its two addresses."""

    process: Process
    port: int
    control_plane: str


def simulated(step: float) -> tuple[object, ...]:
    """The flags of an engine that, like the HTTP engine, takes no time over a prompt."""
    return ("--simulated", "--step-time", step, "--prefill-rate", 0, "--chunk-tokens", 10**8)


async def attached(process: Process, port: int, engines: int) -> None:
    """Wait until the facade on `port` knows of this many engines."""

    async def all_there() -> bool:
        async with aiohttp.request("GET", f"http://{HOST}:{port}/registered_number") as reply:
            return reply.ok and (await reply.json())["mixed"] >= engines

    await process.until(all_there)


class Stage:
    """Starts shapes whose engines all step at one pace."""

    def __init__(
        self, processes: Processes, cores: Cores, step: float, dialect: str = "vllm"
    ) -> None:
        self._dialect = dialect
        self._processes = processes
        self._cores = cores
        self._step = step
        self._engine_port = 0

    async def start(self, name: str) -> Shape:
        if name in OURS:
            ours = (self._attach, self._upstream, self._facade, self._sdk, self._workers)
            return await ours[OURS.index(name)]()
        url = await self._http_engine()
        if name == "direct":
            return Shape(self._engine_port, {})
        port = free_port()
        peer = await start_peer(self._processes, name, port, [url], self._cores.router)
        return Shape(port, {"router": peer})

    async def serve(self, *flags: object) -> Served:
        port, grpc_port = free_port(), free_port()
        ports = ("--port", port, "--grpc-port", grpc_port)
        process = self._processes.tokenplane("serve", *ports, *flags, core=self._cores.router)
        await process.listens(grpc_port)
        return Served(process, port, f"{HOST}:{grpc_port}")

    async def add_sidecar(self, served: Served, engines: int = 1) -> Process:
        """Attach the HTTP engine, and wait until the fleet has `engines` in all."""
        arguments = (await self._http_engine(), "--control-plane", served.control_plane)
        sidecar = self._processes.tokenplane("attach", *arguments, core=self._cores.load)
        await attached(sidecar, served.port, engines)
        return sidecar

    async def add_sdk_engine(self, served: Served) -> Process:
        flags = (*simulated(self._step), "--control-plane", served.control_plane)
        engine = self._processes.tokenplane("engine", *flags, core=self._cores.load)
        await attached(engine, served.port, 1)
        return engine

    async def add_sdk_engines(self, served: Served, count: int) -> Process:
        arguments = (served.control_plane, count, self._step)
        engines = self._processes.python(
            "benchmarks.sdk_engines", *arguments, core=self._cores.load
        )
        await attached(engines, served.port, count)
        return engines

    async def _http_engine(self) -> str:
        if not self._engine_port:
            self._engine_port = port = free_port()
            await self._processes.python(
                "benchmarks.http_engine", port, self._step, self._dialect, core=self._cores.load
            ).listens(port)
        return f"http://{HOST}:{self._engine_port}"

    async def _attach(self) -> Shape:
        served = await self.serve()
        sidecar = await self.add_sidecar(served)
        return Shape(served.port, {"router": served.process, "sidecar": sidecar})

    async def _upstream(self) -> Shape:
        served = await self.serve("--upstream", await self._http_engine())
        await attached(served.process, served.port, 1)
        return Shape(served.port, {"router": served.process})

    async def _facade(self) -> Shape:
        served, port = await self.serve(), free_port()
        flags = ("--control-plane", served.control_plane, "--port", port)
        facade = self._processes.tokenplane("facade", *flags, core=self._cores.router)
        sidecar = await self.add_sidecar(served)
        await attached(facade, port, 1)
        shape = Shape(port, {"router": facade, "sidecar": sidecar, "control plane": served.process})
        shape.meters["router"] = lambda: facade.cpu() + served.process.cpu()
        return shape

    async def _sdk(self) -> Shape:
        served = await self.serve()
        await self.add_sdk_engine(served)
        return Shape(served.port, {"router": served.process})

    async def _workers(self) -> Shape:
        served = await self.serve("--workers", WORKERS)
        await self.add_sdk_engines(served, ENGINES_BEHIND_WORKERS)
        shape = Shape(served.port, {"router": served.process})
        shape.meters["control plane"] = lambda: served.process.cpu(children=False)
        return shape
