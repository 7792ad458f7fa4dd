"""The router's peak memory while a 200 MB batch is uploaded, run and downloaded."""

import asyncio
import json
import random
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import HOST, BenchmarkError, Process, Processes
from benchmarks.results import FAULTS, Result, Sample
from benchmarks.rounds import Plan, record
from benchmarks.shapes import Cores, Stage, attached, simulated

MEGABYTES = 200
#: The most lines that a file may have, and long prompts.
LINE_COUNTS = (50_000, 2_000)
PREFIXES = 100
SLOTS, STEP = 256, 0.005
_ENVELOPE_BYTES = 160
_SAMPLE_SECONDS = 0.05


def write_input(path: Path, count: int) -> None:
    """Half of each prompt is one of a few prefixes, in random order."""
    rng, quarter = random.Random(0), (MEGABYTES * 10**6 // count - _ENVELOPE_BYTES) // 4
    prefixes = [rng.randbytes(quarter).hex() for _ in range(PREFIXES)]
    with path.open("w") as file:
        for number in range(count):
            prompt = rng.choice(prefixes) + rng.randbytes(quarter).hex()
            body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": 2}
            line = {"custom_id": f"line-{number:06}", "method": "POST", "body": body}
            print(json.dumps(line | {"url": "/v1/chat/completions"}), file=file)


async def peak_while(router: Process, client: asyncio.subprocess.Process) -> int:
    peak = 0
    try:
        while client.returncode is None:
            peak = max(peak, router.rss())
            await asyncio.sleep(_SAMPLE_SECONDS)
    finally:
        if client.returncode is None:
            client.kill()
    if client.returncode:
        raise BenchmarkError(f"`tokenplane batch run` exited with {client.returncode}")
    return peak


async def measure(processes: Processes, folder: Path, count: int) -> Sample:
    source, output = folder / "in.jsonl", folder / "out.jsonl"
    write_input(source, count)
    served = await Stage(processes, Cores(), STEP).serve("--state-dir", folder, "--no-request-log")
    flags = (*simulated(STEP), "--capacity", SLOTS, "--control-plane", served.control_plane)
    await attached(engine := processes.tokenplane("engine", *flags), served.port, 1)
    idle, began = served.process.rss(), time.monotonic()
    command = ("batch", "run", source, "-o", output, "--url", f"{HOST}:{served.port}")
    client = await asyncio.create_subprocess_exec(sys.executable, "-m", "tokenplane", *command)
    peak = await peak_while(served.process, client)
    took = time.monotonic() - began
    for process in engine, served.process:
        process.kill()
    with output.open() as file:
        ids = [json.loads(line)["custom_id"] for line in file]
    return {
        "idle MB": idle / 1e6,
        "MB above idle": (peak - idle) / 1e6,
        "seconds": took,
        FAULTS: abs(len(ids) - count) + count - len(set(ids)),
    }


async def run(plan: Plan, processes: Processes) -> Result:
    """Each size runs once, in a fresh router with the default store."""
    result = Result(f"A batch of {MEGABYTES} MB", subject="lines")
    for count in LINE_COUNTS:
        with tempfile.TemporaryDirectory(dir=processes.folder) as folder:
            record(result, f"{count:,}", await measure(processes, Path(folder), count))
    figures = [result.figure(row, "MB above idle") or 0 for row in result.rounds]
    result.target(f"{MEGABYTES} MB batch: router MB above idle", max(figures), limit=100)
    return result
