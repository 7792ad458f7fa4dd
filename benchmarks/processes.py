"""Servers on loopback: start them, pin them, read their CPU time and memory, and end them."""

import asyncio
import contextlib
import os
import random
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path
from typing import Self

import psutil

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / ".build"
HOST = "127.0.0.1"
TIMEOUT = 120.0


class BenchmarkError(Exception):
    """A measurement cannot be made, or cannot be trusted."""


def free_port() -> int:
    """A port below the ephemeral range, so that no outgoing connection takes it meanwhile."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_000)
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind((HOST, port))
            return port


def raise_open_files_limit() -> int:
    """Allow this process and its children as many sockets as the system does; say how many."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return hard


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads of a process, to the nanosecond.

    /proc counts in steps of 10 ms. This is the clock that clock_getcpuclockid(3) names on Linux.
    """
    return time.clock_gettime(~pid << 3 | 2)


class Process:
    """A child with its output in a file. Its own children count as part of it."""

    def __init__(self, command: Sequence[object], log: Path, core: int | None, state: str) -> None:
        pin = [] if core is None else ["taskset", "--cpu-list", core]
        env = {k: v for k, v in os.environ.items() if not k.startswith("TOKENPLANE_")}
        env["XDG_STATE_HOME"] = state
        self.log = log
        with log.open("wb") as out:
            self._child = subprocess.Popen(
                [str(word) for word in (*pin, *command)],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=ROOT,
            )
        self.pid = self._child.pid

    def cpu(self, children: bool = True) -> float:
        """Seconds of CPU so far."""
        members = self._tree() if children else [psutil.Process(self.pid)]
        return sum(cpu_seconds(member.pid) for member in members)

    def rss(self) -> int:
        """Resident bytes."""
        return sum(member.memory_info().rss for member in self._tree())

    async def until(self, ready: Callable[[], Awaitable[bool]], timeout: float = TIMEOUT) -> None:
        """Wait for a sign that the process works. A refused connection means "not yet"."""
        deadline = time.monotonic() + timeout
        while self._child.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError):
                if await ready():
                    return
            await asyncio.sleep(0.1)
        raise BenchmarkError(f"{self.log.stem} did not come up: see {self.log}")

    async def listens(self, port: int) -> None:
        """Wait until `port` takes connections."""

        async def accepts() -> bool:
            _, writer = await asyncio.open_connection(HOST, port)
            writer.close()
            return True

        await self.until(accepts)

    def kill(self) -> None:
        """End the process and its children with SIGKILL."""
        if self._child.poll() is None:
            for member in self._tree():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            self._child.wait()

    def _tree(self) -> list[psutil.Process]:
        if self._child.poll() is not None:
            raise BenchmarkError(f"{self.log.stem} has exited: see {self.log}")
        parent = psutil.Process(self.pid)
        return [parent, *parent.children(recursive=True)]


class Processes:
    """Starts processes with their logs in .build/bench/`name`, and kills them on leaving `with`."""

    def __init__(self, name: str) -> None:
        self.folder = BUILD / "bench" / name
        self.folder.mkdir(parents=True, exist_ok=True)
        for stale in self.folder.glob("*.log"):
            stale.unlink(missing_ok=True)
        self._started: list[Process] = []
        self._state = tempfile.TemporaryDirectory(dir=self.folder)

    def start(self, name: str, *command: object, core: int | None = None) -> Process:
        """Run a command, on one core if `core` is given."""
        log = self.folder / f"{len(self._started)}-{name}.log"
        self._started.append(Process(command, log, core, self._state.name))
        return self._started[-1]

    def python(self, module: str, *arguments: object, core: int | None = None) -> Process:
        """Run a module of this repository."""
        return self.start(module, sys.executable, "-m", module, *arguments, core=core)

    def tokenplane(self, command: str, *arguments: object, core: int | None = None) -> Process:
        """Run one of Tokenplane's commands."""
        program = (sys.executable, "-m", "tokenplane")
        return self.start(command, *program, command, *arguments, core=core)

    def kill_all(self) -> None:
        for process in reversed(self._started):
            process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_all()
        self._state.cleanup()
