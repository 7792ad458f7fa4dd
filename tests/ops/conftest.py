import pytest

from tests.harness.processes import Processes


@pytest.fixture(scope="module")
def shared_processes(tmp_path_factory):
    """Processes that last as long as the test module."""
    with Processes(tmp_path_factory.mktemp("shared")) as started:
        yield started
