"""A quick set of seeds. `python -m tests.differential` runs many."""

import pytest

from tests.differential.runs import violations
from tests.differential.workloads import KINDS, kind_of


@pytest.mark.parametrize(
    "seed", range(3 * len(KINDS)), ids=lambda seed: f"{seed}-{kind_of(seed).__name__}"
)
def test_what_completes_behind_round_robin_completes_through_tokenplane(seed):
    assert violations(seed) == []


def test_the_comparison_catches_a_limit_that_refuses_legitimate_work():
    assert "unavailable" in violations(len(KINDS), max_waiting_time=30)[0]
