"""`explain` reports the decision that a real request gets, and changes nothing."""

from random import Random
from typing import get_args

import pytest

from control_plane.routing.settings import PolicyName
from tests.routing.rig import Rig, ask, text
from tokenplane.v1.request_pb2 import Request


def play(policy, explains):
    rig, rng, running, engines = Rig(policy=policy), Random(0), [], []
    for name in "abc":
        rig.add(name, capacity=2)
    for number in range(150):
        request = ask(text(rng.randrange(3), 3000) + text(number, 200), session=str(number % 7))
        request.completion.sampling.seed = 1  # Choosing one would advance the random policies.
        explained = rig.explain(request) if explains else None
        sent = rig.send(request)
        assert explained is None or explained.engine == sent.engine
        engines.append(sent.engine)
        if sent.engine:
            running.append(sent)
        else:
            sent.job.cancel()
        rig.clock.advance(0.05)
        if running and rng.random() < 0.8:
            running.pop(rng.randrange(len(running))).finish()
    return engines


@pytest.mark.parametrize("policy", get_args(PolicyName))
def test_explain_predicts_each_placement_and_wait_without_affecting_them(policy):
    engines = play(policy, explains=True)
    assert engines == play(policy, explains=False)
    assert set(engines) == {"", "a", "b", "c"}


@pytest.mark.parametrize("request_", [Request(embedding={"inputs": [{"text": "x"}]}), ask(rank=5)])
def test_explain_gives_the_error_of_a_request_that_would_be_refused(request_):
    rig = Rig()
    rig.add("a", ranks=2)
    assert rig.explain(request_).refusal == rig.send(request_).failure.message != ""
    assert rig.explain(ask()).refusal == ""
