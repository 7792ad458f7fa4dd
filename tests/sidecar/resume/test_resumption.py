"""An answer resumes when its engine dies, or fails visibly where it could not be right."""

import asyncio
import functools

import pytest
from aiohttp import web

from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import OpenAiMock, Refusal
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import CHAT, COMPLETIONS, MESSAGES, WITH_USAGE

OldVllmMock = functools.partial(VllmMock, knows_ids=False)
TOOLS = [{"type": "function", "function": {"name": "f"}}]
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
PREFILLED = {"continue_final_message": True, "add_generation_prompt": False}


@pytest.fixture
async def rig(start_rig):
    return await start_rig(breaker_failures=1000)


def counts_of(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


class Mortals:
    """Engines whose streams break off, in turn, after the given numbers of tokens."""

    def __init__(self, rig, engines):
        self.rig, self.engines, self.breaks, self.calls = rig, engines, [], []
        #: Whether an answer that is begun again comes out differently.
        self.drifts = False
        for engine in engines:
            engine.on_generate(functools.partial(self._generate, engine))

    @classmethod
    async def attach(cls, rig, *kinds):
        return cls(rig, [await rig.attach(kind(), weights_version="toy") for kind in kinds])

    async def _generate(self, engine, request):
        if not (body := await request.json()).get("stream"):  # In place of a tokenise route.
            return await engine.generate(request)
        engine.dies_after = self.breaks.pop(0) if self.breaks else None
        engine.drift = 1 if self.drifts and body in self.calls else 0
        self.calls.append(body)
        return await engine.generate(request)

    async def ask(self, *breaks, **body):
        self.breaks, self.calls = list(breaks), []
        reply = await self.rig.ask(**WITH_USAGE | {"temperature": 0} | body)
        reply.counted = None if reply.error else self.rig.endings[-1].usage
        return reply

    async def check(self, *breaks, **body):
        undisturbed, resumed = await self.ask(**body), await self.ask(*breaks, **body)
        assert resumed.error is None
        assert resumed.choices == undisturbed.choices
        assert counts_of(resumed.counted) == counts_of(undisturbed.counted)
        assert resumed.raw.count(b'"usage"') > 1 or resumed.counts == counts_of(resumed.counted)
        assert len({(chunk["id"], chunk["object"]) for chunk in resumed.chunks}) == 1
        assert resumed.raw.count(b'"role"') == undisturbed.raw.count(b'"role"')
        assert not resumed.shows_ids

    async def check_refusal(self, after, **body):
        """No engine is asked to continue, so the answer is regenerated. Returns the reason.

        If it comes out the same, the client has all of it. If not, it has its start and an error.
        """
        await self.check(after, **body)
        assert self.calls[-1] == self.calls[0]
        undisturbed = await self.ask(**body)
        self.drifts = True
        broken = await self.ask(after, **body)
        assert broken.error["code"] == "cannot_resume"
        assert broken.text
        assert undisturbed.text.startswith(broken.text)
        return broken.error["message"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("kind", [VllmMock, OldVllmMock, SglangMock])
async def test_a_break_at_any_token_leaves_text_limit_and_usage_as_they_were(rig, kind, path):
    """That includes breaks inside a character, and between the last token and the usage."""
    mortals = await Mortals.attach(rig, kind, kind)
    for after in range(23):
        await mortals.check(after, path=path, max_tokens=22)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize("kind", [VllmMock, OldVllmMock])
async def test_a_stop_string_across_the_break_ends_the_answer(rig, kind, path):
    mortals = await Mortals.attach(rig, kind, kind)
    for after in range(20, 30):
        await mortals.check(after, path=path, stop=["one, tx", "two, "], max_tokens=60)


@pytest.mark.parametrize("kind", [SglangMock, FastDeployMock])
async def test_a_stop_string_whose_start_was_already_delivered_ends_the_answer(rig, kind):
    mortals = await Mortals.attach(rig, kind, kind)
    whole, resumed = await mortals.ask(stop="two, "), await mortals.ask(27, stop="two, ")
    assert resumed.choices[0][1] == "stop"
    assert resumed.counts == whole.counts
    assert resumed.text.endswith("one, tw")


async def test_vllm_resumes_from_token_ids_also_a_second_time(rig):
    mortals = await Mortals.attach(rig, VllmMock, VllmMock, VllmMock)
    await mortals.check(3, 4, max_completion_tokens=30, min_tokens=5)
    _, second, third = mortals.calls
    assert len(third["prompt"]) == len(second["prompt"]) + 4
    assert (second["max_tokens"], second["min_tokens"]) == (27, 2)
    assert (third["max_tokens"], third["min_tokens"]) == (23, 0)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"path": COMPLETIONS},
        {"path": COMPLETIONS, "prompt": [65, 63]},
        {"n": 3, "seed": 7, "temperature": 1},
        {"path": COMPLETIONS, "prompt": ["One?", "Two?"], "n": 2, "seed": 7, "temperature": 1},
        {"tools": TOOLS},
        {"messages": IMAGE},
        {"messages": [*MESSAGES, {"role": "assistant", "content": ""}]} | PREFILLED,
    ],
)
@pytest.mark.parametrize("kinds", [(VllmMock, VllmMock), (VllmMock, SglangMock)])
async def test_every_shape_of_request_is_resumed(rig, kinds, body):
    mortals = await Mortals.attach(rig, *kinds)
    await mortals.check(7, **body)
    if "tools" in body or ("messages" in body and body["messages"] == IMAGE):
        assert "messages" in mortals.calls[-1]  # Only the chat route knows tools and images.


async def test_a_truncated_prompt_stays_the_same_prompt(rig):
    mortals = await Mortals.attach(rig, VllmMock, VllmMock)
    await mortals.check(7, truncate_prompt_tokens=20)
    await mortals.check(7, truncate_prompt_tokens=20, tools=TOOLS)


async def test_with_neither_ids_nor_a_tokenise_route_deltas_count_as_tokens(rig):
    mortals = await Mortals.attach(rig, SglangMock, SglangMock)
    for engine in mortals.engines:
        del engine.routes["/tokenize"]
    await mortals.check(7, max_tokens=20)
    assert mortals.calls[-1]["max_tokens"] == 13


@pytest.mark.parametrize(
    "body",
    [
        {"response_format": {"type": "json_object"}},
        {"guided_regex": "[a-z]+"},
        {"structured_outputs": {"choice": ["a"]}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"path": COMPLETIONS, "echo": True},
    ],
)
async def test_constrained_output_is_never_spliced(rig, body):
    mortals = await Mortals.attach(rig, VllmMock, VllmMock)
    assert "cannot be continued" in await mortals.check_refusal(5, **body)


async def test_an_engine_that_cannot_continue_regenerates(rig):
    mortals = await Mortals.attach(rig, OpenAiMock, OpenAiMock)
    for after in range(23):
        await mortals.check(after, max_tokens=22)
    await mortals.check(7, n=3, seed=5, temperature=1)
    assert "came out differently" in await mortals.check_refusal(5)


@pytest.mark.parametrize(
    ("kind", "body"), [(OpenAiMock, {}), (VllmMock, {"presence_penalty": 0.5})]
)
async def test_a_sampled_answer_gets_a_seed_if_it_may_have_to_be_written_again(rig, kind, body):
    mortals = await Mortals.attach(rig, kind, kind)
    reply = await mortals.ask(5, temperature=0.8, **body)
    first, second = mortals.calls
    assert reply.error is None and first == second
    assert reply.choices == (await mortals.ask(seed=first["seed"], temperature=0.8, **body)).choices
    assert reply.choices != (await mortals.ask(temperature=0.8, **body)).choices


async def test_an_engine_that_refuses_the_continuation_does_not_blame_the_client(rig):
    mortals = await Mortals.attach(rig, SglangMock, SglangMock)

    def leaves_open(body):
        if body.get("continue_final_message"):
            raise Refusal(400, "the template cannot continue")

    for engine in mortals.engines:
        engine.leaves_open = leaves_open
    await mortals.check_refusal(5)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
async def test_fastdeploy_resumes_from_any_token(rig, path):
    """That includes breaks inside a character, and before a space that the next engine drops."""
    mortals = await Mortals.attach(rig, FastDeployMock, FastDeployMock)
    for after in range(23):
        await mortals.check(after, path=path, max_tokens=22)


async def test_fastdeploys_max_tokens_wins_over_the_newer_limit(rig):
    mortals = await Mortals.attach(rig, FastDeployMock, FastDeployMock)
    await mortals.check(5, max_tokens=9, max_completion_tokens=20)
    assert mortals.calls[-1]["max_tokens"] == 4


@pytest.mark.parametrize(
    "body",
    [
        {"path": COMPLETIONS},
        {"path": COMPLETIONS, "prompt": [65, 63]},
        {"n": 3, "seed": 7, "temperature": 1},
        {"path": COMPLETIONS, "prompt": ["One?", "Two?"], "n": 2, "seed": 7, "temperature": 1},
    ],
)
async def test_fastdeploy_resumes_other_shapes_of_request(rig, body):
    await (await Mortals.attach(rig, FastDeployMock, FastDeployMock)).check(7, **body)


async def test_fastdeploy_gets_a_chat_as_ids_also_a_second_time(rig):
    mortals = await Mortals.attach(rig, *[FastDeployMock] * 3)
    await mortals.check(8, 2, max_completion_tokens=30, min_tokens=9)
    _, second, third = mortals.calls
    assert (second["messages"], second["disable_chat_template"]) == ([], True)
    assert third["prompt_token_ids"] == second["prompt_token_ids"] + list(b" c")
    assert (second["max_completion_tokens"], second["min_tokens"]) == (22, 1)
    assert (third["max_completion_tokens"], third["min_tokens"]) == (20, 0)


async def test_fastdeploy_sends_the_text_that_another_engine_held_back(start_rig):
    rig = await start_rig(breaker_failures=1000, policy="round_robin")
    mortals = await Mortals.attach(rig, VllmMock, FastDeployMock)
    body = {"stop": ["one, tx", "never"], "max_tokens": 40}
    whole, resumed_by_fastdeploy = await mortals.ask(**body), 0
    for after in range(20, 30):
        for _ in mortals.engines:
            resumed = await mortals.ask(after, **body)
            assert (resumed.choices, resumed.counts) == (whole.choices, whole.counts)
            resumed_by_fastdeploy += "prompt_token_ids" in mortals.calls[-1]
            await mortals.ask(max_tokens=1)  # So that the other engine is the first next time.
    assert resumed_by_fastdeploy


@pytest.mark.parametrize(
    "body",
    [
        {"tools": TOOLS},
        {"messages": IMAGE},
        {"logprobs": True},
        {"reasoning_max_tokens": 5},
    ],
)
async def test_fastdeploy_is_not_asked_for_what_ids_cannot_restore(rig, body):
    mortals = await Mortals.attach(rig, FastDeployMock, FastDeployMock)
    await mortals.check_refusal(5, **body)
    assert all(seen.body["stream"] for engine in mortals.engines for seen in engine.generations)


@pytest.mark.parametrize("trait", [{"echoes_text": False}, {"thinks_again": True}])
async def test_a_fastdeploy_whose_join_cannot_be_shown_right_is_not_spliced(rig, trait):
    mortals = await Mortals.attach(rig, FastDeployMock, FastDeployMock)
    for engine in mortals.engines:
        vars(engine).update(trait)
    await mortals.check_refusal(5)


async def test_a_client_that_asked_for_ids_is_not_shown_the_longer_prompt(rig):
    mortals = await Mortals.attach(rig, VllmMock, VllmMock)
    reply = await mortals.ask(5, return_token_ids=True, tools=TOOLS)
    assert reply.error is None
    assert reply.raw.count(b'"prompt_token_ids":[') == 1


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [
        (VllmMock, "new_sampler", "on"),
        (VllmMock, "presence_penalty", 0.5),
        (VllmMock, "thinking_token_budget", 0),
        (OldVllmMock, "include_reasoning", False),
        (SglangMock, "repetition_penalty", 1.1),
        (SglangMock, "ignore_eos", True),
        (FastDeployMock, "invented", 1),  # This one does not publish its fields.
    ],
)
async def test_a_field_that_is_unsafe_or_unclassed_stops_a_splice_by_name(rig, kind, field, value):
    mortals = await Mortals.attach(rig, kind, kind)
    assert field in await mortals.check_refusal(5, **{field: value})


@pytest.mark.parametrize(
    "body",
    [
        {"invented": 1},
        {"stop_regex": "SGLang's alone"},
        {"new_sampler": "off"},
        {"presence_penalty": 0, "include_reasoning": True, "bad_words": [], "suffix": None},
    ],
)
async def test_a_field_that_is_ignored_or_turned_off_does_not_stop_a_splice(rig, body):
    await (await Mortals.attach(rig, VllmMock, VllmMock)).check(5, **body)


async def test_a_field_that_only_the_first_engine_obeyed_stops_a_splice(rig):
    mortals = await Mortals.attach(rig, SglangMock, VllmMock)
    mortals.engines[1].on_generate(mortals.engines[1].generate)
    mortals.engines[1].drift = 1
    assert "stop_regex" in (await mortals.ask(5, stop_regex="two")).error["message"]
    assert [seen.body["messages"] for seen in mortals.engines[1].generations] == [MESSAGES]


async def test_an_engine_with_another_chat_template_does_not_continue(rig):
    mortals = await Mortals.attach(rig, VllmMock, VllmMock)
    other = mortals.engines[1]
    other.routes["/tokenize"] = lambda _: asyncio.sleep(0, web.json_response({"tokens": [1, 2]}))
    other.on_generate(other.generate)
    other.drift = 1
    assert "prompt differently" in (await mortals.ask(5)).error["message"]
    assert [seen.body["messages"] for seen in other.generations] == [MESSAGES]


async def test_a_template_that_rewrites_the_chat_for_a_continuation_is_detected(rig):
    mortals = await Mortals.attach(rig, SglangMock, SglangMock)
    for engine in mortals.engines:
        engine.prompts = lambda body, usual=engine.prompts: [
            [*(b"!" * bool(body.get("continue_final_message"))), *usual(body)[0]]
        ]
    assert "changes the prompt's tokens" in await mortals.check_refusal(5)


@pytest.mark.parametrize(
    ("kind", "reason"), [(SglangMock, "abort"), (FastDeployMock, "recover_stop")]
)
async def test_a_finish_reason_that_marks_a_cut_is_not_taken_for_an_end(rig, kind, reason):
    mortals = await Mortals.attach(rig, kind, kind)
    undisturbed, first = await mortals.ask(), mortals.engines[0]
    await mortals.ask()  # So that it is the first engine's turn again.
    usual = first.deltas
    first.deltas = lambda *given: [*usual(*given)[:4], ("", 0, reason)]
    resumed = await mortals.ask()
    assert (resumed.choices, resumed.counts) == (undisturbed.choices, undisturbed.counts)
    assert len(mortals.calls) == 2
