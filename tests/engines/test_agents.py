"""Agents' answers survive a break on the real engines, with their own parsers and grammars."""

import asyncio
import itertools
import json

import pytest
from jsonschema import validate
from tokenizers import Tokenizer

from tests.clients.agents import ClaudeCode, Codex
from tests.clients.tap import Tap
from tests.engines.breaks import Breaks
from tests.engines.client import call
from tests.engines.servers.gguf_model import convert
from tests.engines.servers.llamacpp import llama_server
from tests.engines.servers.models import MODEL
from tests.engines.servers.server import ready
from tests.engines.servers.sglang import sglang
from tests.engines.servers.vllm import PARSERS_THAT_THINK, say, vllm
from tests.harness import scripts
from tests.harness.agents import APIS, Agents
from tests.harness.processes import ROOT
from tests.harness.scripted_model import scripted_model
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS

ENGINES = ("vllm", "sglang", "llamacpp")
UNHELD = {"x-hold-tool-calls": "false"}
PLANNED = (scripts.PLAN_REASONING, scripts.PLAN_TEXT, scripts.CALLS)


@pytest.fixture(scope="module")
def folder(shared):
    return scripted_model(shared.folder / "scripted", scripts.SCRIPTS)


@pytest.fixture(scope="module")
def on_vllm(shared, folder):
    parts = ("engines/servers/short_agent_prompts.jinja", "harness/chat_template.jinja")
    template = shared.folder / "template.jinja"
    template.write_text("".join((ROOT / "tests" / part).read_text() for part in parts))
    return ready(vllm(shared, *PARSERS_THAT_THINK, "--chat-template", template, model=folder))


@pytest.fixture(scope="module")
def on_sglang(shared, folder):
    parsers = ("--tool-call-parser", "qwen", "--reasoning-parser", "qwen3")
    return ready(sglang(shared, *parsers, model=folder))


@pytest.fixture(scope="module")
def on_llamacpp(shared, folder):
    convert(folder, file := shared.folder / "scripted.gguf")
    return ready(llama_server(shared, "--jinja", file=file, context=1024))


class Trial:
    def __init__(self, rig, breaks, agents):
        self.rig, self.breaks, self.agents = rig, breaks, agents
        self._numbers = itertools.count()

    async def ask(self, api, prompt, *cuts, headers=None, **asked):
        """The answer, and each stream that it took."""
        self.breaks.by_request[id := f"r{next(self._numbers)}"] = list(cuts)
        headers = {"x-request-id": id} | (headers or {})
        try:
            answer = await self.agents.ask(api, prompt, headers=headers, **asked)
        except Exception as problem:
            problem.add_note(f"cut after {cuts}: {self.breaks.streams[id][-1]}")
            raise
        return answer, self.breaks.streams[id]

    async def cut_everywhere(self, api, prompt, step=1, **asked):
        """The undisturbed answer, and by cut the others. All are continued, none begun again."""
        whole, [(events, first)] = await self.ask(api, prompt, **asked)
        limit = asyncio.Semaphore(4)

        async def cut(after):
            async with limit:
                answer, streams = await self.ask(api, prompt, after, **asked)
            return after, answer, streams

        cuts = sorted({*range(1, events, step), *range(events - 3, events)})
        outcomes = await asyncio.gather(*map(cut, cuts))
        begun_again = [
            after for after, _, streams in outcomes if first in (x for _, x in streams[1:])
        ]
        assert all(after <= 3 for after in begun_again), begun_again  # Before there is any text.
        assert sum(len(streams) > 1 for *_, streams in outcomes) > len(cuts) / 2
        return whole, {after: answer for after, answer, _ in outcomes}


@pytest.fixture
async def trial(request, start_rig):
    server = request.getfixturevalue(f"on_{request.param}")
    rig = await start_rig(breaker_failures=1000)
    breaks = await Breaks.attach(rig, server, relays=3)
    async with Agents(rig.url) as agents:
        yield Trial(rig, breaks, agents)


def on(*engines):
    return pytest.mark.parametrize("trial", engines, indirect=True)


def without_blanks(value):
    """Under load SGLang's parser leaves more or less whitespace before a call, uninterrupted."""
    if isinstance(value, dict):
        return {key: without_blanks(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_blanks, value))
    return value.rstrip() if isinstance(value, str) else value


@on("vllm")
@pytest.mark.parametrize("api", APIS)
async def test_an_agents_answer_survives_a_cut_after_every_event(trial, api):
    whole, broken = await trial.cut_everywhere(api, scripts.PLAN, tools=scripts.TOOLS)
    assert whole.said == PLANNED
    assert {after: x.final for after, x in broken.items() if x.final != whole.final} == {}


@on("vllm")
@pytest.mark.parametrize(
    ("kind", "tool", "parameter"), [(Codex, "exec_command", "cmd"), (ClaudeCode, "Bash", "command")]
)
async def test_a_real_coding_agent_does_not_notice_cuts(
    trial, processes, folder, kind, tool, parameter
):
    """The first stream is cut in its reasoning, and its continuation in the tool call."""
    agent, tap = kind(processes), await Tap(trial.rig.url).start()
    call = json.dumps({"name": tool, "arguments": {parameter: "cat next.txt | tee -a runs.log"}})
    first = f"<think>\nI have to read the file.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    second = "<think>\nNow I know.\n</think>\n\nAll is well."
    (agent.work / "next.txt").write_text(say(second))
    trial.breaks.after = [5, 28]
    try:
        # The template shortens the prompt, which the agent cannot know.
        await agent.connect(tap.url, "--context-tokens", "200000")
        assert await agent.run(say(first)) == 0
    finally:
        await tap.stop()
    assert (agent.answer.strip(), agent.runs.read_text()) == ("All is well.", say(second))
    assert [exchange.status for exchange in tap.posts] == [200, 200]
    # Only a translated request is resumed, and only a continuation has a body of its own.
    [cut, whole] = [trial.breaks.streams[exchange.id] for exchange in tap.posts]
    assert len({json.dumps(body) for _, body in cut}) == len(cut) == 3 and len(whole) == 1
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    turns = [
        f"<|im_start|>user\n{say(x)}<|im_end|>\n<|im_start|>assistant\n" for x in (first, second)
    ]
    texts = "".join(turns), f"{first}<|im_end|>{second}<|im_end|>"
    assert agent.usage == tuple(len(tokenizer.encode(text).ids) for text in texts)


@on("sglang", "llamacpp")
@pytest.mark.parametrize("api", APIS)
async def test_an_agents_answer_survives_cuts_on_the_other_engines(trial, api):
    step = 4 + APIS.index(api)
    whole, broken = await trial.cut_everywhere(api, scripts.PLAN, step, tools=scripts.TOOLS)
    assert whole.said == PLANNED
    for after, answer in broken.items():
        assert without_blanks(answer.final) == without_blanks(whole.final), after


@on(*ENGINES)
async def test_json_under_a_nested_schema_survives(trial):
    for api in APIS:
        step = 4 + APIS.index(api)
        whole, broken = await trial.cut_everywhere(api, scripts.FILL, step, schema=scripts.SCHEMA)
        assert json.loads(whole.text) == scripts.FILLED
        for after, answer in broken.items():
            assert answer.final == whole.final, (api, after)


@on(*ENGINES)
async def test_a_later_turn_survives(trial):
    """The prompt has the markers of earlier reasoning and calls."""
    call = {"id": "c", "type": "function", "function": {"name": "time", "arguments": '{"zone": 1}'}}
    messages = [
        {"role": "user", "content": "When is it?"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": scripts.NOON},
    ]
    whole, broken = await trial.cut_everywhere(
        "chat", "", 2, tools=scripts.TOOLS, messages=messages
    )
    assert whole.said == ("Now I know.", scripts.LAST_WORDS, [])
    assert all(answer.final == whole.final for answer in broken.values())


@on(*ENGINES)
async def test_a_json_object_survives(trial):
    wanted = {"type": "json_object"}
    _, broken = await trial.cut_everywhere("chat", scripts.FILL, 11, response_format=wanted)
    assert all(json.loads(answer.text) == scripts.FILLED for answer in broken.values())


@on(*ENGINES)
async def test_a_conversation_goes_on_after_the_token_limit_cuts_a_call(trial):
    responses = trial.agents.openai.responses
    tools = [{"type": "function"} | tool["function"] for tool in scripts.TOOLS]
    asked = {"temperature": 0, "tools": tools}
    tokens = (await responses.create(input=scripts.PLAN, **asked)).usage.output_tokens
    for limit in range(tokens - 2, 0, -1):
        stream = await responses.create(
            input=scripts.PLAN, max_output_tokens=limit, stream=True, **asked
        )
        cut = [event async for event in stream][-1].response
        if (cut.output[-1].type, cut.output[-1].status) == ("function_call", "incomplete"):
            break
    else:
        pytest.fail("no limit fell inside a call")
    assert cut.status == "incomplete"
    go_on, asked["max_output_tokens"] = {"role": "user", "content": "Go on"}, 2
    by_id = await responses.create(input=[go_on], previous_response_id=cut.id, **asked)
    items = [{"role": "user", "content": scripts.PLAN}, *cut.output, go_on]
    replayed = await responses.create(input=items, **asked)
    assert by_id.usage.input_tokens == replayed.usage.input_tokens > cut.usage.input_tokens


@on(*ENGINES)
async def test_an_agent_takes_its_turns_without_streaming(trial):
    """A tool's result selects the second turn, so the first must have come back complete."""
    responses, messages = trial.agents.openai.responses, trial.agents.anthropic.messages
    functions = [tool["function"] for tool in scripts.TOOLS]
    asked = {"temperature": 0, "tools": [{"type": "function"} | each for each in functions]}
    first = await responses.create(input=scripts.PLAN, **asked)
    assert [(x.name, json.loads(x.arguments)) for x in first.output[2:]] == scripts.CALLS
    results = [
        {"type": "function_call_output", "call_id": made.call_id, "output": scripts.NOON}
        for made in first.output[2:]
    ]
    second = await responses.create(input=results, previous_response_id=first.id, **asked)
    assert second.output_text.strip() == scripts.LAST_WORDS

    tools = [{"name": each["name"], "input_schema": each["parameters"]} for each in functions]
    asked = {
        "model": "default",
        "max_tokens": 200,
        "tools": tools,
        "extra_body": {"temperature": 0},
    }
    turns = [{"role": "user", "content": scripts.PLAN}]
    first = await messages.create(messages=turns, thinking={"type": "adaptive"}, **asked)
    assert [(x.name, x.input) for x in first.content[2:]] == scripts.CALLS
    results = [
        {"type": "tool_result", "tool_use_id": made.id, "content": scripts.NOON}
        for made in first.content[2:]
    ]
    turns += [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = await messages.create(messages=turns, **asked)
    assert second.content[-1].text.strip() == scripts.LAST_WORDS


@on(*ENGINES)
async def test_the_rest_of_the_json_is_held_to_its_schema(trial):
    """The model's own answer has an age of 7, which this schema forbids."""
    schema = json.loads(json.dumps(scripts.SCHEMA))
    schema["$defs"]["node"]["properties"]["age"]["minimum"] = 100
    body = {"schema": schema, "logit_bias": {"109": 20, "77": 15, "18": 10}}  # Of }, ] and ".
    answer, streams = await trial.ask("chat", scripts.FILL, 25, **body)
    assert len(streams) == 2 and "response_format" not in streams[1][1]
    validate(json.loads(answer.text), schema)


@on(*ENGINES)
async def test_a_forced_call_survives(trial):
    whole, broken = await trial.cut_everywhere(
        "chat", scripts.ACT, 3, tools=scripts.TOOLS, force=True
    )
    assert whole.calls == [("time", {"zone": 12})]
    assert all(answer.said == whole.said for answer in broken.values())


@on(*ENGINES)
async def test_calls_that_are_not_held_back_survive(trial):
    asked = {"tools": scripts.TOOLS, "headers": UNHELD}
    _, broken = await trial.cut_everywhere("chat", scripts.PLAN, 3, **asked)
    assert all(answer.said == PLANNED for answer in broken.values())


@on(*ENGINES)
async def test_a_sampled_answer_survives_two_breaks(trial):
    possible = [(why, text, [("go", city)]) for why, text, city in scripts.GUESSES]
    asked, seen = {"tools": scripts.TOOLS, "temperature": 1}, []
    for after in range(3, 36, 3):
        answer, _ = await trial.ask("messages", scripts.GUESS, after, 6, **asked)
        seen.append(possible.index(answer.said))
    assert len(set(seen)) > 2
    assert {x.abilities.reach for x in trial.rig.fleet.plane.registry.engines.values()} == {
        REACH_BETWEEN_CALLS
    }


@on("vllm")
async def test_an_answer_with_hidden_reasoning_survives(trial):
    for after in range(14, 75, 4):
        asked = {"tools": scripts.TOOLS, "include_reasoning": False}
        answer, streams = await trial.ask("chat", scripts.PLAN, after, **asked)
        assert answer.said == ("", *PLANNED[1:]), after
        assert after < 24 or streams[-1][1] != streams[0][1] or len(streams) == 1


@on(*ENGINES)
async def test_tokens_are_counted_as_the_engine_counts_them(trial):
    agents = trial.agents
    tools = [{"type": "function"} | tool["function"] for tool in scripts.TOOLS]
    counted = await agents.openai.responses.input_tokens.count(input=scripts.PLAN, tools=tools)
    answer, _ = await trial.ask("responses", scripts.PLAN, tools=scripts.TOOLS)
    assert counted.input_tokens == answer.final["usage"]["input_tokens"]
    long = [{"role": "user", "content": "word " * 3000}]
    too_long = await agents.anthropic.messages.count_tokens(model="default", messages=long)
    assert too_long.input_tokens > 3000


async def test_a_chain_on_a_vllm_that_stores_responses_outlives_the_router(
    start_rig, processes, folder
):
    storing = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"}
    server = ready(vllm(processes, *PARSERS_THAT_THINK, model=folder, env=storing))
    previous, prompts = None, []
    for _ in range(2):
        rig = await start_rig()
        await rig.attach(server)
        body = {"input": scripts.TALK, "previous_response_id": previous, "stream": True}
        made = (await rig.ask("/v1/responses", model=MODEL, **body)).chunks[-1]["response"]
        assert not await rig.fleet.server.responses.memory.sizes()
        assert rig.endings[-1].usage.completion_tokens == made["usage"]["output_tokens"] > 20
        previous, prompts = made["id"], [*prompts, made["usage"]["input_tokens"]]
    assert prompts[1] > 2 * prompts[0]
    assert (await call(rig, f"/v1/responses/{previous}"))["status"] == "completed"
