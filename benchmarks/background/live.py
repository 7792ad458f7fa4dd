"""Interactive requests beside a batch, over real sockets: `tokenplane serve` against smg.

Both routers get the same lines, as many at once as the fleet has slots. Tokenplane gets them with
`service_tier: "flex"`, and smg as plain requests.
"""

import argparse
import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import aiohttp
import uvloop

from benchmarks import peers
from benchmarks.background.engine import MODEL, TOKEN
from benchmarks.background.http_engines import SPEEDS
from benchmarks.background.workload import ENGINES, FLAT, HEADER, Ask, Run, Workload
from benchmarks.processes import HOST, BenchmarkError, Processes, free_port
from benchmarks.routing import rig

_SLOTS = ENGINES * FLAT.slots
_WARM_UP_SECONDS = 4.0


class Load:
    def __init__(
        self, session: aiohttp.ClientSession, port: int, engines: Sequence[str], compression: float
    ) -> None:
        self._compression = compression
        self._session, self._engines = session, engines
        self._url = f"http://{HOST}:{port}/v1/completions"
        self._workload, self.run = Workload(), Run()

    async def measure(self, seconds: float, tier: dict[str, str] | None) -> Run:
        """Run a batch whose lines have the fields `tier`, or none if that is None."""
        began, numbers = self._now(), itertools.count()
        async with asyncio.TaskGroup() as group:
            lines = [] if tier is None else [self._lines(numbers, tier) for _ in range(_SLOTS)]
            workers = [group.create_task(each) for each in lines]
            asks = self._workload.interactive(_WARM_UP_SECONDS + seconds, str(tier))
            interactive = [group.create_task(self._ask(each, began)) for each in asks]
            await self._sleep(_WARM_UP_SECONDS)
            before = await self._slot_seconds()
            await self._sleep(seconds)
            after = await self._slot_seconds()
            self.run.count_slots(seconds * _SLOTS, after[0] - before[0], after[1] - before[1])
            await asyncio.wait(interactive)
            await self._slot_seconds()
            for worker in workers:
                worker.cancel()
        return self.run

    def _now(self) -> float:
        return time.monotonic() * self._compression

    async def _sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds / self._compression)

    async def _ask(self, ask: Ask, began: float) -> None:
        await self._sleep(began + ask.at - self._now())
        sent_at, first_at, tokens = self._now(), 0.0, 0
        async with self._session.post(self._url, json=_body(ask) | {"stream": True}) as reply:
            async for line in reply.content:
                if TOKEN.encode() in line:
                    first_at, tokens = first_at or self._now(), tokens + 1
        if tokens != ask.max_tokens:
            raise BenchmarkError(f"an answer has {tokens} tokens, not {ask.max_tokens}")
        if ask.at > _WARM_UP_SECONDS:
            self.run.add(sent_at, first_at, self._now(), tokens)

    async def _lines(self, numbers: Iterator[int], tier: dict[str, str]) -> None:
        for number in numbers:
            line = self._workload.line(number)
            async with self._session.post(self._url, json=_body(line) | tier) as reply:
                answer = await reply.json()
            if not reply.ok or answer["choices"][0]["text"] != TOKEN * line.max_tokens:
                raise BenchmarkError(f"line {number} is not whole: {answer}")
            self.run.answered[number] = line.max_tokens

    async def _slot_seconds(self) -> list[float]:
        """The slot time of interactive requests and of lines. Also updates the generated tokens."""
        slots, generated = [0.0, 0.0], Counter[int]()
        for url in self._engines:
            async with self._session.get(f"{url}/benchmark/counts") as reply:
                counts = await reply.json()
            slots = [a + b for a, b in zip(slots, counts["slots"], strict=True)]
            generated.update(dict(counts["generated"]))
        self.run.generated = generated
        return slots


def _body(ask: Ask) -> dict[str, object]:
    return {"model": MODEL, "prompt": ask.prompt, "max_tokens": ask.max_tokens}


async def measure(
    router: str, speeds: str, seconds: float, compression: float, has_batch: bool
) -> Run:
    with Processes(f"background-{router}-{speeds}-{has_batch}") as processes:
        port, ports = free_port(), set[int]()
        while len(ports) < ENGINES:
            ports |= {free_port()} - {port}
        fleet = processes.python("benchmarks.background.http_engines", speeds, compression, *ports)
        for each in ports:
            await fleet.listens(each)
        engines = [f"http://{HOST}:{each}" for each in ports]
        if router == "smg":
            await peers.start_peer(processes, router, port, engines)
        else:
            upstreams = [f"--upstream={url}" for url in engines]
            serve = await rig.start_serve(processes, port, free_port(), *upstreams)
            await rig.until_attached(serve, port, ENGINES)
        tier = {"service_tier": "flex"} if router == "tokenplane" else {}
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            load = Load(session, port, engines, compression)
            return await load.measure(seconds, tier if has_batch else None)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=35, help="of each run (default: 35)")
    parser.add_argument("--routers", nargs="+", default=("tokenplane", "smg"))
    parser.add_argument("--steps", nargs="+", choices=SPEEDS, default=SPEEDS)
    parser.add_argument("--compression", type=float, default=1, help="below 1 for a slow machine")
    given = parser.parse_args()
    print(HEADER)
    for speeds, router in itertools.product(given.steps, given.routers):
        # The two runs share the machine, so that they meet the same noise.
        alone, beside = await asyncio.gather(
            *(
                measure(router, speeds, given.seconds, given.compression, each)
                for each in (False, True)
            )
        )
        print(beside.row(f"{router}, {speeds} steps", alone), flush=True)


if __name__ == "__main__":
    uvloop.run(main())
