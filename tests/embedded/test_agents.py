"""Reasoning, tools and schemas on the embedded engine."""

import contextlib
import itertools
import json
import signal

import agents as agents_sdk
import pydantic
import pytest
from jsonschema import validate

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.embedded.engine import EmbeddedEngine
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.sdk.settings import LinkSettings
from tests.apis.test_translation import changed, places
from tests.embedded.test_whole_path import Router
from tests.harness import scripts
from tests.harness.agents import APIS, Agents
from tests.harness.fleet import Fleet
from tests.harness.model import tiny_model
from tests.harness.relay import Relay
from tests.harness.scripted_model import scripted_model
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

HELLO = [{"role": "user", "content": "hi"}]
LLAMA_TEMPLATE = """{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}
<{{ m.role }}>{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception("one") }} {%
endif %}{% set f = m.tool_calls[0].function %} {"name": "{{ f.name }}", "parameters": {{ f.arguments
| tojson }}}{% else %}{{ m.content }}{% endif %} </s>{% endfor %}
<assistant>"""


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("model") / "scripted", scripts.SCRIPTS)


class Mortal(EmbeddedEngine):
    """An attempt breaks off after as many sends as the next of `breaks` says."""

    def __init__(self, model, breaks):
        settings = EmbeddedSettings(model=str(model), threads=1, kv_memory_mb=64)
        super().__init__(settings, LinkSettings(), Access())
        self.breaks, self.resumed = breaks, 0

    async def generate(self, attempt):
        self.resumed += attempt.resume is not None
        left = self.breaks.pop(0) if self.breaks else None
        if left is not None:
            attempt._outbox = cutting = _Cutting(attempt._outbox, left)
        await super().generate(attempt)
        if left is not None and cutting.left < 0:
            raise Failure(REASON_ENGINE_FAILED, "cut")


class _Cutting:
    def __init__(self, outbox, left):
        self._outbox, self.left, self.counted = outbox, left, outbox.counted

    def __getattr__(self, name):
        self.left -= 1
        return getattr(self._outbox, name) if self.left >= 0 else lambda *_: None


@pytest.fixture
async def start():
    async with (
        Fleet(breaker_failures=1000, retry_delay=0) as fleet,
        Agents(await fleet.facade()) as agents,
    ):
        agents.breaks = []

        async def start(model, count=2):
            agents.engines = [Mortal(model, agents.breaks) for _ in range(count)]
            for number, engine in enumerate(agents.engines):
                await fleet.add(engine, name=str(number))
            return agents

        yield start


@pytest.mark.parametrize(
    ("prompt", "asked"),
    [
        (scripts.PLAN, {"tools": scripts.TOOLS}),
        (scripts.ACT, {"tools": scripts.TOOLS, "force": True}),
        (scripts.FILL, {"schema": scripts.SCHEMA}),
        (scripts.GUESS, {"tools": scripts.TOOLS, "temperature": 1, "seed": 5}),
    ],
    ids=["calls", "forced", "schema", "sampled"],
)
async def test_reasoning_calls_and_json_resume_exactly_from_any_token(
    start, scripted, prompt, asked
):
    agents = await start(scripted)
    wholes = {api: await agents.ask(api, prompt, **asked) for api in APIS}
    expected = {
        scripts.PLAN: [(scripts.PLAN_REASONING, scripts.PLAN_TEXT, scripts.CALLS)],
        scripts.ACT: [("No words now.", "", scripts.CALLS[1:])],
        scripts.FILL: [("Keep to the form.", json.dumps(scripts.FILLED), [])],
        scripts.GUESS: [(why, text, [("go", city)]) for why, text, city in scripts.GUESSES],
    }
    assert all(whole.said in expected[prompt] for whole in wholes.values())
    assert wholes["responses"].final["usage"]["output_tokens_details"]["reasoning_tokens"]
    tokens = wholes["chat"].final["usage"][1]
    for after in range(2, tokens + 2):
        agents.breaks.append(after)
        api = APIS[after % 3]
        assert await agents.ask(api, prompt, **asked) == wholes[api], after
    assert sum(engine.resumed for engine in agents.engines) == tokens


@pytest.mark.parametrize("template", [None, LLAMA_TEMPLATE], ids=["in words", "bare JSON"])
async def test_even_random_weights_keep_to_a_schema_and_to_a_forced_call(start, tmp_path, template):
    folder = tiny_model(tmp_path / "tiny", max_position_embeddings=2048)
    if template:
        (folder / "chat_template.jinja").write_text(template)
    agents = await start(folder)
    assert agents.engines[0]._model.template_supports_tools == bool(template)
    fields = {
        "n": {"type": "integer", "minimum": 3, "maximum": 9},
        "s": {"maxLength": 4, "type": "string"},
    }
    schema = {
        "type": "object",
        "properties": fields,
        "required": ["n", "s"],
        "additionalProperties": False,
    }
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema}} for name in "ab"
    ]
    for seed in range(4):
        sampling = {"temperature": 1, "seed": seed}
        agents.breaks.append(6 + seed)
        validate(
            json.loads((await agents.ask("chat", "hi", schema=schema, **sampling)).text), schema
        )
        agents.breaks.append(30 + seed)
        one = {"parallel_tool_calls": False}
        [(name, arguments)] = (await agents.ask("chat", "hi", tools, True, **sampling | one)).calls
        assert name in "ab"
        validate(arguments, schema)
        free = await agents.ask("messages", "hi", tools, **sampling)
        assert free.text and not free.calls


async def test_a_stop_sequence_is_named_and_a_prefilled_answer_continued(start, scripted):
    messages = (await start(scripted, 1)).anthropic.messages
    asked = {"model": "default", "max_tokens": 99, "extra_body": {"temperature": 0}}
    talk = [{"role": "user", "content": scripts.TALK}]
    stopped = await messages.create(messages=talk, stop_sequences=[", and"], **asked)
    assert (stopped.content[1].text, stopped.stop_sequence) == ("One, two", ", and")
    begun = [{"type": "thinking", "thinking": scripts.TALK_REASONING, "signature": ""}]
    begun.append({"type": "text", "text": "One, two,"})
    rest = await messages.create(messages=[*talk, {"role": "assistant", "content": begun}], **asked)
    assert [block.text for block in rest.content] == [" and then three."]
    counted = await messages.count_tokens(model="default", messages=talk)
    assert (
        counted.input_tokens == stopped.usage.input_tokens + stopped.usage.cache_read_input_tokens
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": "("},
        {"$ref": "http://127.0.0.1:1/schema"},
        {"type": "array", "uniqueItems": True},
        {"type": "integer", "minimum": 5, "maximum": 1},
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_refused(tiny, schema):
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    with pytest.raises(Failure, match="response_format cannot be enforced"):
        await tiny.ask(messages=HELLO, response_format=wanted)
    function = {"name": "f", "parameters": {"properties": {"x": schema}, "required": ["x"]}}
    await tiny.ask(messages=HELLO, tools=[{"type": "function", "function": function}], max_tokens=2)
    strict = [{"type": "function", "function": function | {"strict": True}}]
    with pytest.raises(Failure, match="tools cannot be enforced"):
        await tiny.ask(messages=HELLO, tools=strict)


class Tripwire(Relay):
    """Between an engine and its control plane. It kills the engine that sends the next trigger."""

    def __init__(self, address, triggers):
        super().__init__(int(address.rpartition(":")[2]))
        self._triggers = triggers

    def passes(self, data):
        if not (self._triggers and self._triggers[0] in data):
            return True
        self._triggers.pop(0)
        self.process.signal_all(signal.SIGKILL)
        return False


def run_config(router):
    provider = agents_sdk.OpenAIProvider(openai_client=router.client)
    return agents_sdk.RunConfig(model="default", model_provider=provider, tracing_disabled=True)


async def test_an_agents_sdk_run_finishes_while_its_engines_are_killed(processes, scripted):
    """kill -9 meets the first turn before each of its calls, and the second in its text."""
    called = []

    @agents_sdk.function_tool
    def air(city: str) -> str:
        called.append(city)
        return "cold"

    @agents_sdk.function_tool
    def time(zone: int) -> str:
        called.append(zone)
        return scripts.NOON

    triggers = [b'"name":"air"', b'"name":"time"', b" and"]
    async with Router(processes, "serve") as router, contextlib.AsyncExitStack() as stack:
        for name in "abcd":
            tripwire = await stack.enter_async_context(Tripwire(router.address, triggers))
            flags = ("--control-plane", tripwire.address, "--threads", 1, "--model", scripted)
            tripwire.process = processes.tokenplane("engine", "--name", name, *flags)
        await until(lambda: router.has_engines(4), timeout=180)
        agent = agents_sdk.Agent(name="planner", tools=[air, time])
        run = agents_sdk.Runner.run_streamed(agent, scripts.PLAN, run_config=run_config(router))
        assert [event async for event in run.stream_events()]
        assert not triggers and await router.has_engines(1)
    assert (run.final_output, called) == (scripts.LAST_WORDS, ["Oslo", 12])


class Capital(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=20)
    is_large: bool


async def test_the_three_sdks_work_with_the_default_model(processes):
    @agents_sdk.function_tool
    def weather(city: str) -> str:
        """The weather in a city."""
        called.append(city)
        return "It is 3 degrees and raining."

    called, question = [], "What is the capital of France?"
    async with Router(processes, "up", "--threads", 1) as router, Agents(router.url) as agents:
        settings = agents_sdk.ModelSettings(extra_body={"seed": 1})
        agent = agents_sdk.Agent(name="helper", tools=[weather], model_settings=settings)
        run = await agents_sdk.Runner.run(
            agent, "What is the weather in Oslo?", run_config=run_config(router)
        )
        assert called == ["Oslo"] and "3 degrees" in run.final_output
        assert "Paris" in (await agents.ask("messages", question)).text
        parsed = await router.client.chat.completions.parse(
            model="default",
            messages=[{"role": "user", "content": question}],
            response_format=Capital,
            temperature=0,
        )
        assert parsed.choices[0].message.parsed.city == "Paris"


async def test_an_odd_value_among_tools_or_formats_is_the_clients_error(tiny):
    function = {
        "name": "f",
        "parameters": {"properties": {"x": {"type": "string"}}},
        "strict": True,
    }
    made = {"id": "c", "function": {"name": "f", "arguments": "{}"}}
    body = {
        "messages": [{"role": "assistant", "tool_calls": [made], "reasoning": "Hm"}, *HELLO],
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
        "chat_template_kwargs": {"messages": 1},
        "reasoning_effort": "low",
    }
    outcomes = set()
    for path, value in itertools.product(places(body), (None, 7, "x", [[]], {"type": []})):
        try:
            await tiny.ask(**changed(body, path, value), max_tokens=1)
        except Failure as failure:
            outcomes.add(failure.label)
    assert outcomes == {"invalid_request"}
