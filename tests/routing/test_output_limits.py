"""Coding agents send a huge output limit with every turn. It must not distort routing."""

import pytest

from tests.routing.rig import Rig, ask, text


@pytest.mark.parametrize("clamps", [True, False])
def test_a_huge_limit_does_not_count_as_load(clamps):
    rig = Rig("a")
    rig.send(ask(max_tokens=128_000, clamp_max_tokens=clamps))
    assert 2048 <= rig.engines["a"].active_tokens < 2100


@pytest.mark.parametrize(
    ("prompt_tokens", "clamps", "used"),
    [(100, True, {"small", "large"}), (100, False, {"large"}), (24_000, True, {"large"})],
)
def test_a_clamped_limit_needs_only_the_context_for_an_ordinary_answer(prompt_tokens, clamps, used):
    rig = Rig()
    rig.add("small", context_limit=32_768), rig.add("large", context_limit=200_000)
    asks = [ask(text(n, prompt_tokens), 128_000, clamp_max_tokens=clamps) for n in range(4)]
    assert rig.spread(asks).keys() == used
