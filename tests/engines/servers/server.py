"""What the servers have in common: where they are installed, their ports and their start."""

import itertools
import os
import socket
import time
import urllib.request

from tests.harness.processes import ROOT, missing

# Under load, vLLM and SGLang take minutes to start.
_START_SECONDS = 420
# vLLM and SGLang count upwards from the ports that they are given, so each gets a block of ports.
# The blocks lie below the ports of `free_port`, and the two workers take turns.
_BLOCKS = itertools.count(7100 if os.environ.get("PYTEST_XDIST_WORKER") == "gw1" else 7000, 200)


def port_block():
    """The first of 100 ports."""
    return next(_BLOCKS)


def installed(name):
    """The virtual environment that `make test-engines` installs an engine in."""
    folder = ROOT / ".build" / name
    if not (folder / ".done").exists():
        missing(f"{name} is not installed; `make test-engines` installs it")
    return folder


def needs_only_loopback(reason):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        missing(f"{reason}, so it runs only in a network namespace")


def ready(*servers, path="/health"):
    """Wait until every server answers, and give the servers back. They start side by side."""
    deadline = time.monotonic() + _START_SECONDS
    for server in servers:
        while not _answers(server.url + path):
            assert server.poll() is None, server.output[-8000:]
            assert time.monotonic() < deadline, server.output[-8000:]
            time.sleep(0.2)
    return servers if len(servers) > 1 else servers[0]


def _answers(url):
    try:
        with urllib.request.urlopen(url, timeout=30):
            return True
    except OSError:
        return False
