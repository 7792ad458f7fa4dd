"""Real processes on loopback, ended by their ids when the test is over."""

import contextlib
import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.harness.waiting import PATIENCE, until

ROOT = Path(__file__).resolve().parents[2]
# Where `.ci/run` and `make test-engines` install outside programs.
_PROGRAMS = [
    str(ROOT / ".build" / name / "bin") for name in ("tools", "servers", "llamacpp", "ollama")
]


def _own_ports():
    """Each xdist worker has ports of its own, and goes through them from a random place."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(10_000 + worker, 32_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))
    return itertools.islice(
        itertools.cycle(ports), random.SystemRandom().randrange(len(ports)), None
    )


_PORTS = _own_ports()


def free_port():
    """A port that neither another test nor an outgoing connection takes before it is bound."""
    for port in _PORTS:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("the ports go round without end")


def missing(reason):
    """A test that lacks something skips on a laptop, and fails in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def program(name):
    """The path of an outside program."""
    path = shutil.which(name, path=os.pathsep.join([*_PROGRAMS, os.environ["PATH"]]))
    if path is None:
        missing(f"{name} is not installed")
    return path


class Process(subprocess.Popen):
    """A process in a group of its own, with stdout and stderr in one file."""

    def __init__(self, command, log, env, cwd):
        self.log = log
        with log.open("wb") as out:
            super().__init__(
                [str(word) for word in command],
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=subprocess.STDOUT,
                env=env,
                cwd=cwd,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def signal_all(self, number):
        """Signal the process and its children."""
        os.killpg(self.pid, number)

    async def says(self, text, timeout=PATIENCE):
        """Wait until the output holds `text`."""
        await until(lambda: text in self.output or self.poll() is not None, timeout)
        assert text in self.output, self.output

    async def exited(self, timeout=PATIENCE):
        """Wait for the end, and give the exit status."""
        await until(lambda: self.poll() is not None, timeout)
        return self.returncode


class Processes:
    """Starts processes. As a context manager, it kills them at the end and prints their output."""

    def __init__(self, folder):
        self.folder = folder
        self.started = []

    def start(self, *command, env=None, cwd=None):
        clean = {k: v for k, v in os.environ.items() if not k.startswith("TOKENPLANE_")}
        clean |= {"XDG_STATE_HOME": str(self.folder / "state"), "PYTHONUNBUFFERED": "1"}
        log = self.folder / f"process-{len(self.started)}.log"
        self.started.append(Process(command, log, clean | (env or {}), cwd))
        return self.started[-1]

    def tokenplane(self, *arguments, **options):
        return self.start(sys.executable, "-m", "tokenplane", *arguments, **options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            with contextlib.suppress(ProcessLookupError):
                process.signal_all(signal.SIGKILL)
            process.wait()
            print(f"--- {' '.join(process.args)}\n{process.output[-4000:]}")
