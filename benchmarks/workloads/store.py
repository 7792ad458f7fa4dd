"""What the default SQLite store costs: CPU per request, event loop stalls, and time to start."""

import asyncio
import hashlib
import itertools
import os
import shutil
import statistics
import time
from pathlib import Path

import msgspec

from benchmarks.answers import MODEL, Question
from benchmarks.client import Client
from benchmarks.load import Faults, one_after_another
from benchmarks.processes import HOST, TIMEOUT, BenchmarkError, Process, Processes, free_port
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from control_plane.store.backends.choice import new_backend
from control_plane.store.responses.chains import Chains
from control_plane.store.store import Store
from control_plane.teams.calendar import DAY_SECONDS, name_of
from control_plane.teams.usage import Row
from data_plane.access.callers import key_id
from tokenplane.v1.key_pb2 import KeyRecord
from tokenplane.v1.response_pb2 import StoredResponse

CLIENTS, TOKENS, SECONDS = 64, 16, 6.0
DEVELOPERS, KEYS, DAYS, MODELS = 200, 10_000, 90, 3
CHAINS, TURNS, TURN_BYTES = 1000, 10, 100_000
WRITERS = 8
CPU, START, STALL = "router µs", "start s", "longest stall ms"


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result(
        f"The store: {CLIENTS} clients with {DEVELOPERS} keys; the full one has {KEYS:,} keys, "
        f"{DAYS} days of usage and {CHAINS * TURNS * TURN_BYTES / 1e9:.0f} GB of responses",
        subject="store",
    )
    folder = processes.folder / "databases"
    shutil.rmtree(folder, ignore_errors=True)
    try:
        routers = _Routers(plan, processes)
        await routers.start_engine()
        await _compare_cpu(
            result, plan, routers, {"memory": "memory", "sqlite": f"sqlite:{folder}/0"}
        )
        record(result, "sqlite, full", await _fill(folder / "full"))
        for _ in range(plan.rounds):
            for row, name in (("sqlite", "empty"), ("sqlite, full", "full")):
                began = time.perf_counter()
                process, _ = await routers.start(f"sqlite:{folder / name}", issued=name == "full")
                record(result, row, {START: time.perf_counter() - began})
                process.kill()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    pairs = zip(result.values("sqlite", CPU), result.values("memory", CPU), strict=True)
    ratio = statistics.median(sqlite / memory for sqlite, memory in pairs)
    result.target("CPU per chat request: SQLite / memory", ratio, 1.05)
    full, empty = (statistics.median(result.values(x, START)) for x in ("sqlite, full", "sqlite"))
    result.target("Seconds that a full store adds to a start", full - empty, 2)
    return result


class _Routers:
    def __init__(self, plan: Plan, processes: Processes) -> None:
        self._cores, self._processes, self._engine_port = plan.cores, processes, free_port()

    async def start_engine(self) -> None:
        await self._processes.python(
            "benchmarks.http_engine", self._engine_port, 0, "vllm", core=self._cores.load
        ).listens(self._engine_port)

    async def start(self, store: str, issued: bool = False) -> tuple[Process, int]:
        """Return a router and its port, once it answers a chat. `issued` uses a stored key."""
        port, keys = free_port(), [f"key=listed-{number}" for number in range(DEVELOPERS)]
        process = self._processes.tokenplane(
            *("serve", "--port", port, "--grpc-port", free_port(), "--store", store),
            *("--upstream", f"http://{HOST}:{self._engine_port}", "--api-key", *keys),
            core=self._cores.router,
        )
        client, deadline = Client(port), time.monotonic() + TIMEOUT
        key = f"tp-api-{KEYS - 1}" if issued else "listed-0"
        while (await client.ask(_question(key))).status != 200:
            if time.monotonic() > deadline:
                raise BenchmarkError(f"the router does not answer: see {process.log}")
            await asyncio.sleep(0.02)
        client.close()
        return process, port


def _question(key: str) -> Question:
    question = Question.distinct(TOKENS, stream=False)
    question.headers = f"authorization: Bearer {key}\r\n".encode()
    return question


async def _compare_cpu(
    result: Result, plan: Plan, routers: _Routers, stores: dict[str, str]
) -> None:
    """The difference is smaller than a machine's drift, so both routers run at the same time.

    Identical processes differ by several percent too, so each round starts a new pair.
    """

    async def measure(process: Process, port: int, seconds: float) -> Sample:
        keys = itertools.cycle(f"listed-{number}" for number in range(DEVELOPERS))
        before = process.cpu()
        replies = await one_after_another(port, CLIENTS, seconds, lambda: _question(next(keys)))
        return {CPU: 1e6 * (process.cpu() - before) / len(replies), FAULTS: Faults(replies).total}

    for number in range(2 * plan.rounds):
        rows = sorted(stores, reverse=bool(number % 2))
        started = [await routers.start(stores[row]) for row in rows]
        await asyncio.gather(*(measure(*router, 1) for router in started))
        samples = await asyncio.gather(*(measure(*router, SECONDS) for router in started))
        for row, sample, (process, _) in zip(rows, samples, started, strict=True):
            record(result, row, sample)
            process.kill()


async def _fill(folder: Path) -> Sample:
    """Fill a database. Measure this process's event loop while it writes the responses."""
    store = Store(new_backend(f"sqlite:{folder}", None))
    await store.open()
    await _add_keys_and_usage(store)
    chains, numbers = Chains(store, lambda: DAY_SECONDS), iter(range(CHAINS))
    stalls, writes = [0.0], list[float]()

    async def watch_loop() -> None:
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.001)
            stalls.append(time.perf_counter() - began - 0.001)

    async def write_chains() -> None:
        for chain in numbers:
            messages = b'["start"]'
            for turn in range(TURNS):
                messages = b'%b,"%b"]' % (messages[:-1], os.urandom(TURN_BYTES // 2).hex().encode())
                link = msgspec.json.encode({"previous_response_id": f"{chain}-{turn - 1}"})
                response = StoredResponse(
                    id=f"{chain}-{turn}", response_json=link, messages_json=messages
                )
                began = time.perf_counter()
                await chains.put(f"team-{chain % 10}", response, time.time())
                writes.append(time.perf_counter() - began)

    watcher = asyncio.create_task(watch_loop())
    await asyncio.gather(*(write_chains() for _ in range(WRITERS)))
    watcher.cancel()
    await store.close()
    return {
        "median write ms": 1000 * statistics.median(writes),
        STALL: 1000 * max(stalls),
        "file MB": sum(file.stat().st_size for file in folder.iterdir()) / 1e6,
    }


async def _add_keys_and_usage(store: Store) -> None:
    ids, keys = [], {}
    for number in range(KEYS):
        digest, name = hashlib.sha256(b"tp-api-%d" % number).digest(), f"developer-{number}"
        ids.append(id := key_id(digest))
        keys[f"key/{id}/1"] = KeyRecord(sha256=digest, name=name, revision=1).SerializeToString()
        keys[f"name/{name}"] = id.encode()
    await store.table("keys").put(keys)
    rows = [
        Row(name := f"developer-{number}", id, "key", name, id, f"{MODEL}-{model}", 99, 999, 9, 99)
        for number, id in enumerate(ids[:DEVELOPERS])
        for model in range(MODELS)
    ]
    today = int(time.time() // DAY_SECONDS)
    for day in range(today - DAYS + 1, today + 1):
        chunks = {
            f"{name_of(day)}/earlier/{start // 64}": msgspec.json.encode(rows[start : start + 64])
            for start in range(0, len(rows), 64)
        }
        await store.table("key_usage").put(chunks)
