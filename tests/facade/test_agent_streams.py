"""What keeps a coding agent going: keep-alives, overflow errors, and the end of a turn."""

import asyncio
import json

import anthropic
import pytest

from control_plane.jobs.observer import Observer
from data_plane.apis.messages import writer as message_writer
from data_plane.apis.responses.codex import ABOVE_ANY_CONTEXT
from data_plane.contract.failure import Failure
from data_plane.facade import sink
from tests.facade.engines import Scripted
from tests.facade.translating import SCHEMA, chat_engine
from tests.harness.agent_engine import PIECES, acting
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED, HttpReply
from tokenplane.v1.output_pb2 import Output

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
HISTORY = [USER, {"role": "assistant", "content": "Hello"}, USER]
ASK = {RESPONSES: {"input": "Hi", "store": False}, MESSAGES: {"messages": [USER], "max_tokens": 99}}
TOO_LONG = "The input (2000 tokens) is longer than the model's context length (1024 tokens)."
CREATED = b'event: response.created\ndata: {"type":"response.created","sequence_number":0}\n\n'
FINAL = {
    RESPONSES: b'event: response.completed\ndata: {"type":"response.completed"}\n\n',
    MESSAGES: b'event: message_stop\ndata: {"type":"message_stop"}\n\n',
}


def codex(kind="turn"):
    return {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}


async def events_in(reply):
    async for line in reply.content:
        if line.startswith(b"data: "):
            yield json.loads(line[6:])


async def ask_as_codex(site, items, kind="turn"):
    body = {"input": items, "stream": True, "store": False}
    async with site.http.post(RESPONSES, json=body, headers=codex(kind)) as reply:
        return [event async for event in events_in(reply)] if reply.ok else await reply.json()


def pausing(stop_at):
    """A script that is silent at one place, and the event that lets it continue."""
    go_on = asyncio.Event()
    return acting(stop_at, lambda attempt: go_on.wait()), go_on


# Before the first token, in reasoning, in text, and while a tool call is held.
@pytest.mark.parametrize("stop_at", [0, 1, 3, 7, 10])
async def test_openais_accumulator_accepts_the_keep_alives_of_responses(start_site, stop_at):
    site = await start_site(sse_comment_interval=0.02)
    script, go_on = pausing(stop_at)
    await chat_engine(site, script)
    tools = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ("air", "time")]
    events = []
    async with site.openai.responses.stream(model="default", input="Hi", tools=tools) as stream:
        async for event in stream:
            events.append(event)
            if len(events) == 30:  # More than the answer has before any of these places.
                go_on.set()
        final = await stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events].count("response.created") == 1
    assert (final.output_text, final.model, len(final.output)) == ("Let me look.", "org/model", 4)


@pytest.mark.parametrize("stop_at", [0, 1, 7])
async def test_a_long_silence_on_messages_gets_events_that_change_nothing(
    start_site, monkeypatch, stop_at
):
    monkeypatch.setattr(message_writer, "_PING_SECONDS", 0.03)
    site = await start_site(sse_comment_interval=0.02)
    script, go_on = pausing(stop_at)
    await chat_engine(site, script)
    tools = [{"name": name, "input_schema": SCHEMA} for name in ("air", "time")]
    async with (
        anthropic.AsyncAnthropic(base_url=site.url, api_key="key", max_retries=0) as client,
        client.messages.stream(model="default", tools=tools, **ASK[MESSAGES]) as stream,
    ):
        count = 0
        async for event in stream:  # The SDK drops pings.
            if (count := count + event.type.endswith("_delta")) == 10:
                go_on.set()
        final = await stream.get_final_message()
    thinking, text, *calls = final.content
    assert (thinking.thinking, text.text, len(calls)) == ("I think.", "Let me look.", 2)
    assert (final.stop_reason, final.usage.output_tokens) == ("tool_use", len(PIECES))


async def test_agents_get_keep_alives_more_often_than_the_comment_interval(start_site, monkeypatch):
    monkeypatch.setattr(sink, "AGENT_KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr("data_plane.facade.server._MAX_SWEEP_SECONDS", 0.01)
    site = await start_site(sse_comment_interval=3600)
    await chat_engine(site, pausing(1)[0])
    for path, keep_alive in ((RESPONSES, b'"delta":""'), (MESSAGES, b"event: ping")):
        async with site.http.post(path, json=ASK[path] | {"stream": True}) as reply:
            assert (await reply.content.readuntil(keep_alive)).endswith(keep_alive)


@pytest.mark.parametrize(
    ("path", "keep_alive", "last"),
    [(RESPONSES, "response.in_progress", "response.completed"), (MESSAGES, "ping", "message_stop")],
)
async def test_a_queued_stream_gets_keep_alives(start_site, path, keep_alive, last):
    site = await start_site(sse_comment_interval=0.02)
    script, go_on = pausing(1)
    engine = await site.add(Scripted(script, capacity=1, abilities={}))
    body, types = ASK[path] | {"stream": True}, []
    async with site.http.post(path, json=body):
        await until(lambda: engine.running)
        async with site.http.post(path, json=body) as queued:
            async for event in events_in(queued):
                types.append(event["type"])
                if types.count(keep_alive) == 3 and not go_on.is_set():
                    assert len(engine.attempts) == 1
                    go_on.set()
    assert (types.count(types[0]), types[-1]) == (1, last)


@pytest.mark.parametrize("has_begun", [False, True])
async def test_codex_gets_events_on_a_silent_relayed_stream(start_site, has_begun):
    async def silent(attempt):
        if has_begun:
            attempt.accept(200, "text/event-stream")
            attempt.output(Output(raw=CREATED))
        await asyncio.Event().wait()

    site = await start_site(sse_comment_interval=0.02)
    await site.add(Scripted(silent))
    body = {"input": "Hi", "stream": True, "background": True}
    async with site.http.post(RESPONSES, json=body, headers=codex()) as reply:
        async for event in events_in(reply):
            if event["type"] != "response.created":
                break
    assert event["type"] == "keepalive"


def overflowing(message=TOO_LONG, param=""):
    async def script(attempt):
        body = json.dumps({"error": {"message": message, "code": 400}}).encode()
        raise Failure(REASON_CONTEXT_EXCEEDED, message, param, HttpReply(status=400, body=body))

    return script


@pytest.mark.parametrize("mode", ["translate", "relay"])
async def test_each_api_has_the_overflow_error_that_its_clients_recognise(start_site, mode):
    site = await start_site(agent_apis=mode)
    engine = await site.add(Scripted(overflowing()))
    status, body = await site.call("POST", MESSAGES, json=ASK[MESSAGES])
    message = "prompt is too long: 2000 tokens > 1024 maximum"
    assert (status, body["error"]) == (400, {"type": "invalid_request_error", "message": message})
    status, body = await site.call("POST", RESPONSES, json=ASK[RESPONSES] | {"stream": True})
    assert (status, body["error"]["code"]) == (400, "context_length_exceeded")
    engine.script = overflowing("max_tokens is too large", "max_tokens")
    _, body = await site.call("POST", MESSAGES, json=ASK[MESSAGES])
    assert body["error"]["message"] == "max_tokens is too large"


async def test_any_sdk_engine_is_asked_again_without_a_limit_that_does_not_fit(site):
    async def strict(attempt):
        await (overflowing() if attempt.max_tokens else acting())(attempt)

    await chat_engine(site, strict)
    for path, limit in ((MESSAGES, "max_tokens"), (RESPONSES, "max_output_tokens")):
        assert (await site.call("POST", path, json=ASK[path] | {limit: 128_000}))[0] == 200
    chat = {"messages": [USER], "max_tokens": 128_000}
    assert (await site.call("POST", "/v1/chat/completions", json=chat))[0] == 400


async def test_codex_is_made_to_compact_only_when_that_can_help(site):
    await chat_engine(site, overflowing())
    [event] = await ask_as_codex(site, HISTORY)
    response, usage = event["response"], event["response"]["usage"]
    assert (event["type"], response["end_turn"]) == ("response.completed", False)
    assert (usage["input_tokens"], usage["total_tokens"]) == (0, ABOVE_ANY_CONTEXT)
    for items, kind in (([USER], "turn"), (HISTORY, "compaction")):
        refusal = await ask_as_codex(site, items, kind)
        assert refusal["error"]["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    ("prompt_tokens", "kind", "status"),
    [(990, "turn", "completed"), (990, "compaction", "failed"), (100, "turn", "incomplete")],
)
async def test_codex_compacts_when_the_context_cuts_an_answer(site, prompt_tokens, kind, status):
    async def cut(attempt):
        await attempt.send("Hello")
        attempt.finish("length")
        attempt.usage(prompt_tokens, 10)

    await site.add(Scripted(cut, models=[{"name": "m", "context_limit": 1000}], abilities={}))
    *_, item, last = await ask_as_codex(site, HISTORY, kind)
    assert (item["type"], last["type"]) == ("response.output_item.done", f"response.{status}")
    if status == "completed":
        usage = last["response"]["usage"]
        assert (usage["input_tokens"], usage["total_tokens"]) == (990, ABOVE_ANY_CONTEXT)


class Outcomes(Observer, list):
    def ended(self, job, failure):
        self.append((failure and failure.label, job.charge))


@pytest.mark.parametrize("mode", ["translate", "relay"])
@pytest.mark.parametrize("path", [RESPONSES, MESSAGES])
async def test_a_client_that_leaves_at_the_final_event_counts_as_ok(start_site, mode, path):
    async def slow_to_end(attempt):
        if mode == "relay":
            attempt.accept(200, "text/event-stream")
            attempt.output(Output(raw=FINAL[path]))
        else:
            await attempt.send("Hello")
            attempt.finish()
        await asyncio.sleep(0.05)  # Time for a client that has the final event to disconnect.
        attempt.usage(123, 45)

    site = await start_site(agent_apis=mode)
    site.fleet.plane.observers.append(outcomes := Outcomes())
    await site.add(Scripted(slow_to_end))
    async with site.http.post(path, json=ASK[path] | {"stream": True}) as reply:
        await reply.content.readuntil(FINAL[path].split(b"\n")[0])
        reply.close()
    await until(lambda: outcomes)
    assert outcomes == [(None, (123, 0, 45))]
