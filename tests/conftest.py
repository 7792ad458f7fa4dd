import compileall
import signal

import pytest
from hypothesis import settings

from tests.harness.processes import ROOT, Processes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with SIGINT ignored, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Where PYTHONDONTWRITEBYTECODE is set, each process would take twice as long to start."""
    if not hasattr(config, "workerinput"):
        for package in ("control_plane", "data_plane", "gen", "tokenplane"):
            compileall.compile_dir(ROOT / package, quiet=1)


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture(autouse=True)
def private_state(tmp_path, monkeypatch):
    """Engines in the test's own process must not find each other's drains."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
