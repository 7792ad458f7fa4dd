"""Servers take up to a minute to start, so tests share them and leave them as they found them."""

import re

import pytest

from tests.engines.servers import sglang as sglang_server
from tests.engines.servers import vllm as vllm_server
from tests.engines.servers.server import ready
from tests.harness.processes import Processes
from tests.sidecar.conftest import rig, start_rig

__all__ = ["rig", "start_rig"]


# The tests of these have one worker, and all others the second. So each server starts only once.
_VLLM = re.compile("vllm|nixl|rust|ollama")


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.xdist_group("vllm" if _VLLM.search(item.nodeid) else "others"))
    # The openai SDK marks the completions route as deprecated.
    item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """For the processes of one file's tests."""
    with Processes(tmp_path_factory.mktemp("servers")) as processes:
        yield processes


@pytest.fixture(scope="session")
def _lasting(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("servers")) as processes:
        yield processes


@pytest.fixture(scope="session")
def vllm(_lasting):
    flags = (*vllm_server.PARSERS, "--enable-sleep-mode", "--enable-lora", "--max-lora-rank", 8)
    return ready(vllm_server.vllm(_lasting, *flags))


@pytest.fixture(scope="session")
def sglang(_lasting):
    flags = ("--tool-call-parser", "qwen", "--admin-api-key", sglang_server.ADMIN_KEY)
    return ready(sglang_server.sglang(_lasting, *flags, "--enable-priority-scheduling"))


@pytest.fixture
def engine(request):
    """The server that a test's parameter names."""
    return request.getfixturevalue(request.param)
