import collections
import math

import numpy as np
import pytest

from data_plane.embedded.parameters import read_parameters
from data_plane.embedded.sampling import sample
from tests.harness.driver import resume_after
from tests.harness.model import TINY_END
from tokenplane.v1.request_pb2 import Request

SAYS_A = {"logit_bias": {"97": 100}}


def draws(logits, prompt=(), answer=(), **sampling):
    """The share of each token over many seeds."""
    parameters = read_parameters(Request(chat={"sampling": sampling}), len(logits), frozenset())
    scores, tokens = np.array(logits, np.float32), [*prompt, *answer]
    counts = collections.Counter(
        sample(scores, tokens, len(answer), parameters, seed, 0) for seed in range(-1000, 1000)
    )
    return [counts[token] / 2000 for token in range(len(logits))]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, [5, 3, 2]),
        ({"temperature": 0}, [1, 0, 0]),
        ({"temperature": 0.5}, [25, 9, 4]),
        ({"top_k": 2}, [5, 3, 0]),
        ({"top_k": 1000}, [5, 3, 2]),
        ({"top_k": -1, "top_p": 0.7}, [5, 3, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0]),
        ({"top_p": 0}, [1, 0, 0]),
        ({"logit_bias": [{"token_id": 2, "bias": math.log(4)}]}, [5, 3, 8]),
        ({"min_tokens": 1, "stop_token_ids": [0]}, [0, 3, 2]),
    ],
)
def test_tokens_come_with_the_right_probabilities(sampling, weights):
    shares = draws(np.log([5, 3, 2]), **sampling)
    assert shares == pytest.approx([weight / sum(weights) for weight in weights], abs=0.03)
    assert [bool(share) for share in shares] == [bool(weight) for weight in weights]


@pytest.mark.parametrize(
    ("sampling", "penalised"),
    [
        ({"presence_penalty": 1}, [2, -2, 0, 0]),
        ({"frequency_penalty": 1}, [2, -3, 0, 0]),
        ({"repetition_penalty": 2}, [1, -2, 0.5, 0]),
    ],
)
def test_penalties_count_the_right_tokens(sampling, penalised):
    history = {"prompt": [0], "answer": [1, 1, 2]}
    assert draws([2, -1, 1, 0], **history, **sampling) == draws(penalised, **history)


async def test_a_seed_repeats_the_answer_and_choices_differ(tiny):
    first, again, other = [await tiny.ask("hi", n=2, seed=seed) for seed in (1, 1, 2)]
    assert resume_after(first.deltas) == resume_after(again.deltas)
    assert first.tokens(0) != first.tokens(1) != other.tokens(1)


async def test_text_is_the_decoding_of_the_tokens(tiny):
    reply = await tiny.ask("hi", max_tokens=300, ignore_eos=True)
    data = bytes(token for token in reply.tokens() if token < 256)
    assert reply.text() == data.decode(errors="replace")


async def test_an_answer_ends_at_the_end_token_unless_told_otherwise(tiny):
    ends = {"logit_bias": {str(TINY_END): 100}, "max_tokens": 6}
    for options, count, reason in [
        ({}, 1, "stop"),
        ({"min_tokens": 3}, 4, "stop"),
        ({"ignore_eos": True}, 6, "length"),
        ({**SAYS_A, "stop_token_ids": [97]}, 1, "stop"),
    ]:
        reply = await tiny.ask("hi", **ends | options)
        assert (reply.ending.usage.completion_tokens, reply.finish_reason()) == (count, reason)
        assert "</s>" not in reply.text()


async def test_a_stop_string_is_left_out_and_a_false_start_is_not(tiny):
    for options, text, reason in [
        ({"stop": "aaa"}, "", "stop"),
        ({"stop": ["aab", "x"]}, "aaaaaa", "length"),
        ({"stop": "aa", "min_tokens": 4}, "aaa", "stop"),
    ]:
        reply = await tiny.ask("hi", max_tokens=6, **SAYS_A, **options)
        assert (reply.text(), reply.finish_reason()) == (text, reason)


async def test_logprobs_are_the_models_own(tiny):
    reply = await tiny.ask("hi", max_tokens=3, logprobs=20, **SAYS_A)
    chosen = [entry for delta in reply.deltas for entry in delta.logprobs]
    assert [(entry.token, entry.text_offset) for entry in chosen] == [("a", at) for at in range(3)]
    top = [entry.logprob for entry in chosen[0].top]
    assert top == sorted(top, reverse=True) and len(top) == 20
    assert chosen[0].logprob < top[0] and 0.3 < sum(map(math.exp, top)) < 1
    turns = [{"role": "user", "content": "hi"}]
    chat = await tiny.ask(
        messages=turns, max_tokens=1, temperature=0, logprobs=True, top_logprobs=1
    )
    (entry,) = chat.deltas[0].logprobs
    assert entry.token_bytes == bytes(chat.tokens()) == entry.top[0].token_bytes


async def test_usage_counts_each_prompt_once(tiny):
    reply = await tiny.ask(["one", "three"], n=3, ignore_eos=True)
    usage = reply.ending.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (8, 96, 104)


async def test_each_delta_can_carry_the_usage_so_far(tiny):
    options = {"stream": True, "stream_options": {"continuous_usage_stats": True}}
    reply = await tiny.ask("hi", max_tokens=3, **SAYS_A, **options)
    assert [output.usage.total_tokens for output in reply.outputs[:3]] == [3, 4, 5]
