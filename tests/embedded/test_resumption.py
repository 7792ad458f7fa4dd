"""Another engine continues an answer exactly, wherever it was cut."""

import pytest

from data_plane.contract.failure import Failure
from tests.harness.driver import resume_after
from tests.harness.model import TINY_END
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.request_pb2 import Progress, Resume


def only(data):
    """Lets a tiny model say nothing but these tokens."""
    return {"logit_bias": dict.fromkeys(map(str, data), 100), "temperature": 2}


@pytest.fixture
async def resumed_everywhere(embedded):
    """Checks a request after each of its deltas, and gives the undisturbed reply."""
    first, second = await embedded(), await embedded()

    async def check(prompt="hello", **body):
        body = {"seed": 5, "max_tokens": 20} | body
        whole = await first.ask(prompt, **body)
        for cut in range(1, len(whole.deltas) + 1):
            await second.engine.clear_cache()
            before = whole.deltas[:cut]
            rest = await second.ask(prompt, resume=resume_after(before), **body)
            assert resume_after(before + rest.deltas) == resume_after(whole.deltas)
            assert rest.ending.usage.total_tokens == whole.ending.usage.total_tokens
        return whole

    return check


@pytest.mark.parametrize("temperature", [0, 0.9])
async def test_greedy_and_seeded_answers_resume_exactly(resumed_everywhere, temperature):
    whole = await resumed_everywhere(temperature=temperature, top_p=0.9, ignore_eos=True)
    assert len(whole.tokens()) == 20


async def test_choices_that_end_at_different_times_resume_exactly(resumed_everywhere):
    whole = await resumed_everywhere(["a", "b"], n=2, **only([*b"abcdef", TINY_END]))
    assert len({len(whole.tokens(choice)) for choice in range(4)}) > 1


async def test_a_stop_string_spans_the_break(resumed_everywhere):
    whole = await resumed_everywhere(stop="abb", max_tokens=60, **only(b"ab"))
    assert whole.finish_reason() == "stop"
    assert whole.text() + "abb" == bytes(whole.tokens()).decode()


async def test_a_character_spans_the_break(resumed_everywhere):
    assert "é" in (await resumed_everywhere(**only("é".encode()))).text()


async def test_penalties_remember_the_tokens_before_the_break(resumed_everywhere):
    penalties = {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 1.01}
    whole = await resumed_everywhere(**only(b"abcd") | {"temperature": 0}, **penalties)
    assert set(whole.text()) == set("abcd")


async def test_min_tokens_counts_the_tokens_before_the_break(resumed_everywhere):
    assert len((await resumed_everywhere(min_tokens=5, **only([TINY_END]))).tokens()) == 6


async def test_text_without_ids_is_continued(tiny):
    body = {"seed": 1, "max_tokens": 12, **only(b"abc")}
    whole = await tiny.ask("hello", **body)
    resume = Resume(choices=[Progress(text=whole.text()[:5], deltas=2)])
    rest = await tiny.ask("hello", resume=resume, **body)
    assert rest.text() == whole.text()[5:]
    assert rest.ending.usage.completion_tokens == 12


@pytest.mark.parametrize(
    "choices",
    [
        [Progress(text="b", token_ids=[97])],
        [Progress(token_ids=[999])],
        [Progress(text="aaaaa", token_ids=list(b"aaaaa"))],
        [Progress(index=1, text="a")],
        [Progress(text="a"), Progress(text="a")],
    ],
)
async def test_what_this_model_cannot_have_said_is_not_continued(tiny, choices):
    with pytest.raises(Failure) as caught:
        await tiny.ask("hello", max_tokens=4, resume=Resume(choices=choices))
    assert caught.value.reason == REASON_CANNOT_RESUME
