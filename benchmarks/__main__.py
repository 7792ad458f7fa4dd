"""Measure Tokenplane beside other routers. Tables go to stdout as Markdown, progress to stderr."""

import argparse
import asyncio
import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from benchmarks import chaos
from benchmarks.overload import workload as overload
from benchmarks.processes import BUILD, BenchmarkError, Processes, raise_open_files_limit
from benchmarks.results import Result, targets_markdown
from benchmarks.rounds import Plan
from benchmarks.shapes import SHAPES, Cores
from benchmarks.workloads import (
    batch_memory,
    first_token,
    fleet,
    hop,
    large_request,
    many_streams,
    memory,
    requests,
    scale,
    soak,
    store,
    streams,
    translation,
)

Workload = Callable[[Plan, Processes], Coroutine[Any, Any, Result]]

#: These workloads compare times, so they are pinned to cores and need a quiet machine.
TIMED: dict[str, Workload] = {
    "hop": hop.run,
    "streams": streams.run,
    "reasoning": partial(streams.run, part="reasoning"),
    "tool-arguments": partial(streams.run, part="arguments"),
    "fastdeploy": partial(streams.run, dialect="fastdeploy"),
    "requests": partial(requests.one_message, kilobytes=1),
    "long-prompts": partial(requests.one_message, kilobytes=50),
    "agents": partial(requests.agents, turns=False),
    "agents-turns": partial(requests.agents, turns=True),
    "agents-streamed": partial(requests.agents, turns=True, stream=True),
    "api-tokens": translation.run,
    "first-token": first_token.run,
    "many-streams": many_streams.run,
    "fleet": fleet.run,
    "scale": scale.run,
    "large-request": large_request.run,
    "store": store.run,
}
WORKLOADS: dict[str, Workload] = TIMED | {
    "memory": memory.run,
    "batch-memory": batch_memory.run,
    "overload": overload.run,
    "chaos": chaos.run,
    "soak": soak.run,
}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help=f"all, or some of {', '.join(WORKLOADS)} (default: all but the last two)",
    )
    parser.add_argument("--routers", nargs="+", choices=SHAPES, default=(), help="only these")
    parser.add_argument("--rounds", type=int, default=3, help="rounds of each (default: 3)")
    parser.add_argument("--soak-minutes", type=float, default=10, help="(default: 10)")
    parser.add_argument(
        "--results",
        type=Path,
        default=BUILD / "bench" / "results",
        help="the folder for WORKLOAD.json, with every round (default: .build/bench/results)",
    )
    arguments = parser.parse_args()
    if arguments.workloads == ["all"]:
        arguments.workloads = list(WORKLOADS)
    if unknown := [name for name in arguments.workloads if name not in WORKLOADS]:
        parser.error(f"no workload is called {unknown[0]!r}: choose from {', '.join(WORKLOADS)}")
    if arguments.rounds < 1 or not arguments.soak_minutes > 0:
        parser.error("--rounds and --soak-minutes must be positive")
    return arguments


@contextlib.contextmanager
def pinned(core: int | None) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, allowed if core is None else {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


async def unless_terminated(workload: Coroutine[Any, Any, Result]) -> Result:
    """SIGTERM cancels the run, so that its processes are ended too."""
    task = asyncio.create_task(workload)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    return await task


def measure(name: str, arguments: argparse.Namespace) -> Result:
    cores = Cores.pick() if name in TIMED else Cores()
    plan = Plan(cores, arguments.rounds, arguments.routers, arguments.soak_minutes)
    began = time.monotonic()
    print(name, file=sys.stderr)
    with pinned(cores.load), Processes(name) as processes:
        result = uvloop.run(unless_terminated(WORKLOADS[name](plan, processes)))
    print(f"  took {time.monotonic() - began:.0f} s", file=sys.stderr)
    arguments.results.mkdir(parents=True, exist_ok=True)
    (arguments.results / f"{name}.json").write_bytes(msgspec.json.encode(result))
    return result


def main() -> int:
    """Fails if a workload could not be measured or an answer was not whole, not for a miss."""
    arguments = parse_arguments()
    raise_open_files_limit()
    names, results = arguments.workloads or list(WORKLOADS)[:-2], []
    for name in names:
        try:
            results.append(measure(name, arguments))
            print(results[-1].markdown(), flush=True)
        except BenchmarkError as error:
            print(f"{name} was not measured: {error}", file=sys.stderr)
        except (KeyboardInterrupt, asyncio.CancelledError):
            break
    print(targets_markdown(results))
    return int(len(results) < len(names) or any(result.faults for result in results))


if __name__ == "__main__":
    sys.exit(main())
