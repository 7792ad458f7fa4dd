from typing import get_args

import pytest

from control_plane.routing.settings import PolicyName
from data_plane.contract.failure import Failure
from tests.routing.rig import Rig, ask, text
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL
from tokenplane.v1.request_pb2 import Request

LONG = text("long", 2048)


def side(role, *methods, alone=False, **profile):
    transfers = [{"method": method} for method in methods or ["x"]]
    return {"role": role, "transfers": transfers, "abilities": {"works_alone": alone}, **profile}


def test_context_limits_steer_but_never_refuse():
    rig = Rig()
    rig.add("small", 1000), rig.add("large", 4000)

    def engines(tokens, max_tokens=2, keep=0):
        requests = [ask(text(f"{tokens} {keep} {n}", tokens), max_tokens) for n in range(4)]
        for request in requests:
            request.completion.sampling.truncate_prompt_tokens = keep
        return {rig.send(request).finish().engine for request in requests}

    assert engines(100) == engines(3000, keep=100) == engines(3000, keep=-1) == {"small", "large"}
    assert engines(900) == engines(100, max_tokens=950) == engines(9000) == {"large"}


def test_a_cold_engine_gets_work_only_when_the_warm_ones_are_full():
    rig = Rig()
    rig.add("cold", cold=True), rig.add("warm", capacity=3)
    assert [rig.send().engine for _ in range(4)] == ["warm"] * 3 + ["cold"]


def test_an_embedding_goes_to_one_engine_that_can_embed():
    rig, embed = Rig("a"), {"embedding": {"inputs": [{"text": "x"}]}}
    assert rig.send(Request(**embed)).failure.reason == REASON_UNSUPPORTED
    rig.add("p", **side(ROLE_PREFILL))
    rig.add("d", **side(ROLE_DECODE) | {"abilities": {"embeds": True}})
    assert rig.send(Request(**embed)).job.running.engine.name == "d"


def test_a_pair_shares_weights_group_and_method():
    rig = Rig()
    rig.add("p", **side(ROLE_PREFILL, "x", "y"))
    rig.add("weights", **side(ROLE_DECODE, weights_version="2"))
    rig.add("group", **side(ROLE_DECODE, kv_group="far"))
    rig.add("method", **side(ROLE_DECODE, "z"))
    sent = rig.send()
    assert not sent.engine and not rig.plane.status().ready
    rig.add("d", **side(ROLE_DECODE, "y"))
    assert sent.pair == ("p", "d")
    alone = {name for name, engine in rig.engines.items() if rig.routing.lacks_partner(engine)}
    assert alone == {"weights", "group", "method"}


def test_prefill_is_chosen_by_cache_and_decode_by_load():
    rig = Rig()
    for n in "12":
        rig.add(f"p{n}", **side(ROLE_PREFILL)), rig.add(f"d{n}", **side(ROLE_DECODE))
    assert [rig.send(ask(LONG)).pair for _ in range(2)] == [("p1", "d1"), ("p1", "d2")]
    assert rig.send(ask(text(0, 2048))).pair[0] == "p2"


def test_no_prefill_starts_without_a_slot_on_a_decode_engine():
    rig = Rig()
    rig.add("p", **side(ROLE_PREFILL)), rig.add("d", **side(ROLE_DECODE, capacity=1))
    assert rig.spread([ask(), ask()]) == {"d": 1, "": 1}
    assert rig.engines["p"].leases == 1


def test_little_uncached_prompt_goes_to_a_mixed_engine_and_so_does_what_no_pair_can_take():
    rig = Rig("m")
    rig.send(ask(LONG)).finish()
    rig.add("p", **side(ROLE_PREFILL, capacity=1)), rig.add("d", **side(ROLE_DECODE))
    prompts = ["hi", LONG + "more", text(0, 2048), text(1, 2048)]
    assert [rig.send(ask(prompt)).engine for prompt in prompts] == ["m", "m", "d", "m"]


@pytest.mark.parametrize(("local", "leases"), [(0, 2), (100, 1)])
def test_prefill_is_skipped_only_below_the_setting(local, leases):
    rig = Rig(local_prefill_tokens=local)
    rig.add("p", **side(ROLE_PREFILL)), rig.add("d", **side(ROLE_DECODE, alone=True))
    assert rig.spread([ask(), ask(LONG)]) == {"d": 2}
    assert rig.engines["p"].leases == leases


def test_a_decode_engine_works_alone_when_no_prefill_is_left_but_not_after_one_fault():
    rig = Rig()
    rig.add("p", **side(ROLE_PREFILL)), rig.add("d", **side(ROLE_DECODE, alone=True))
    sent = rig.send()
    sent.job.running.prefill.fail(Failure(REASON_ENGINE_FAILED, "no"))
    rig.clock.advance(1)
    assert sent.pair == ("p", "d") and sent.job.tries == 2
    rig.remove("p")
    rig.clock.advance(1)
    assert sent.job.running.engine.name == "d"


@pytest.mark.parametrize("policy", get_args(PolicyName))
def test_explaining_changes_no_later_decision(policy):
    def routes(explaining):
        rig = Rig("abcd", policy=policy)
        for n in range(60):
            request = ask(LONG + text(n, 500), session=str(n % 3))
            request.completion.sampling.seed = 1
            foretold = rig.explain(request).engine if explaining else None
            engine = rig.send(request).engine
            assert foretold in (None, engine)
            yield engine

    assert list(routes(True)) == list(routes(False))


def test_an_explanation_has_a_score_or_a_reason_for_each_engine():
    rig = Rig()
    rig.add("full", capacity=1), rig.send()
    rig.add("holder"), rig.send(ask(LONG)).finish()
    rig.add("idle"), rig.add("small", 100), rig.add("drained"), rig.add("p", **side(ROLE_PREFILL))
    rig.beat("drained", condition={"drained": True})
    reply = rig.explain(ask(LONG))
    by_name = {each.engine: each for each in reply.candidates}
    assert (reply.engine, reply.policy, reply.prompt_tokens) == ("holder", "cache_aware", 2048)
    assert by_name["holder"].cached_tokens == 2048
    assert by_name["holder"].score < by_name["idle"].score
    assert {name: each.excluded for name, each in by_name.items() if each.excluded} == {
        "full": "at its capacity",
        "small": "its context may be too small",
        "drained": "drained",
        "p": "has no partner for this request",
    }
