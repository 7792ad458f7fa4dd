"""A team cannot learn from cache hits what another team has sent."""

import contextlib
import json

import pytest
from aiohttp import web

from data_plane.access.settings import TeamSettings
from data_plane.sidecar.stream.shared_cache import json_without_cache_hits, without_cache_hits
from tests.harness.waiting import until
from tests.sidecar.mocks.openai import MODEL, OpenAiMock, Refusal, open_stream
from tests.sidecar.mocks.rooms import Rooms
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tests.sidecar.rig import CHAT, COMPLETIONS, MESSAGES, WITH_USAGE, Rig
from tokenplane.v1.usage_pb2 import GetUsageRequest

KEYS = ("name=ann,team=red,key=ann", "name=bob,team=red,key=bob", "name=eve,key=eve")
HITS = 7


@pytest.fixture
async def start():
    async with contextlib.AsyncExitStack() as stack:
        defaults = {"api_key": KEYS, "team": (TeamSettings("red"),), "admin_secret": "admin"}
        yield lambda **settings: Rig.start(stack, **defaults | settings)


def always_hitting(kind):
    class Hitting(kind):
        async def hand_off(self, request, body, prompts):
            return HITS, {}

    return Hitting()


def of(key):
    return {"headers": {"x-api-key": key}}


async def salt_of(rig, engine, key, path=CHAT, **body):
    await rig.ask(path, **of(key), **body)
    assert engine.seen[-1].path == path
    return engine.seen[-1].body.get("cache_salt")


async def test_each_team_has_its_own_salt_on_every_route(start):
    rig = await start(facade={"agent_apis": "relay"})
    engine = await rig.attach(VllmMock())
    reds, eves = [await salt_of(rig, engine, key) for key in ("ann", "eve")]
    assert len({None, reds, eves}) == 3
    for path, body in (
        (CHAT, {"cache_salt": None}),
        (COMPLETIONS, {}),
        ("/v1/embeddings", {"input": "Hi"}),
        ("/v1/messages", {"messages": MESSAGES}),
        ("/v1/responses", {"input": "Hi", "cache_salt": ["list"]}),
    ):
        assert await salt_of(rig, engine, "bob", path, **body) == reds, path
    assert await salt_of(rig, engine, "eve", cache_salt=reds) not in (None, reds, eves)


async def test_a_salt_depends_on_the_admin_secret_and_not_on_the_replica_or_key_order(start):
    salts = []
    for keys, secret in (("a", "b"), "admin"), (("b", "a"), "admin"), (("a", "b"), "other"):
        rig = await start(api_key=keys, team=(), admin_secret=secret)
        salts.append(await salt_of(rig, await rig.attach(VllmMock()), "a"))
    assert salts[0] == salts[1] != salts[2]


async def test_a_team_that_opts_out_and_a_keyless_router_add_no_salt(start):
    for settings in (
        {"team": (TeamSettings("red", private_cache=False),)},
        {"api_key": (), "team": ()},
    ):
        rig = await start(**settings)
        engine = await rig.attach(VllmMock())
        assert await salt_of(rig, engine, "ann") is None
        assert await salt_of(rig, engine, "ann", cache_salt="own") == "own"


async def reported_hits(rig, key):
    """The cached tokens that each API reports, unary and streamed."""
    found = []
    for stream in False, True:
        chat = await rig.ask(**of(key), **WITH_USAGE if stream else {})
        found.append(chat.chunks[-1]["usage"]["prompt_tokens_details"]["cached_tokens"])
        last = (await rig.ask("/v1/responses", **of(key), input="Hello", stream=stream)).chunks[-1]
        found.append(last.get("response", last)["usage"]["input_tokens_details"]["cached_tokens"])
        message = await rig.ask("/v1/messages", **of(key), messages=MESSAGES, stream=stream)
        usage = [chunk["usage"] for chunk in message.chunks if "usage" in chunk][-1]
        found.append(usage["cache_read_input_tokens"])
    return found


@pytest.mark.parametrize("transport", ["direct", "grpc"])
async def test_hits_in_a_shared_cache_reach_the_operator_but_no_client(start, transport):
    rig = await start(
        team=(TeamSettings("red", private_cache=False),), facade={"transport": transport}
    )
    await rig.attach(always_hitting(OpenAiMock))
    assert await reported_hits(rig, "ann") == [0] * 6  # Red has opted out, but eve has not.
    await until(lambda: not rig.fleet.plane.jobs)
    usage = await rig.fleet.admin.GetUsage(GetUsageRequest(), metadata=[("x-api-key", "admin")])
    assert [row.cached_tokens for row in usage.usage] == [6 * HITS]


@pytest.mark.parametrize(
    ("kind", "keys"), [(VllmMock, KEYS), (SglangMock, KEYS), (OpenAiMock, KEYS[:2])]
)
async def test_hits_are_reported_with_a_salt_or_with_a_single_team(start, kind, keys):
    rig = await start(api_key=keys, facade={"agent_apis": "translate"})
    await rig.attach(always_hitting(kind))
    assert await reported_hits(rig, "ann") == [HITS] * 6


async def test_relayed_replies_show_no_hits_in_a_shared_cache(start):
    rig = await start(facade={"agent_apis": "relay"})
    engine = await rig.attach(OpenAiMock())
    said = {"type": "tool_use", "input": {"usage": {"cached_tokens": 3}}}
    message = {"content": [said], "usage": {"input_tokens": 2, "cache_read_input_tokens": HITS}}

    async def handler(request):
        if not (await request.json())["stream"]:
            return web.json_response(message)
        stream, data = await open_stream(request), json.dumps({"message": message}).encode()
        await stream.write(b"event: message_start\ndata: %b\n\n" % data)
        await stream.write(b"event: message_stop\ndata: {}\n\n")
        return stream

    engine.routes["/v1/messages"] = handler
    hidden = {"content": [said], "usage": {"input_tokens": 9, "cache_read_input_tokens": 0}}
    ask = {**of("eve"), "messages": MESSAGES}
    assert (await rig.ask("/v1/messages", **ask, stream=False)).json == hidden
    streamed = await rig.ask("/v1/messages", **ask, stream=True)
    assert streamed.raw.startswith(b"event: message_start\n")
    assert streamed.chunks == [{"message": hidden}, {}]


def test_every_field_that_implies_a_hit_is_hidden():
    timings = {"cache_n": 90, "prompt_n": 10, "prompt_ms": 1.5, "predicted_n": 4}
    reply = {"model": MODEL, "timings": timings, "prompt_progress": {"cache": 90}}
    assert without_cache_hits(reply) == {
        "model": MODEL,
        "timings": {"cache_n": 0, "prompt_n": 100, "predicted_n": 4},
    }
    assert timings["cache_n"] == 90
    batch = b'[{"meta_info":{"cached_tokens":9,"cached_tokens_details":{"device":9}}}]'
    assert json_without_cache_hits(batch) == batch.replace(b"9", b"0")
    for other in b"[DONE]", b'{"text": "\\"usage\\""}', b'"usage"':
        assert json_without_cache_hits(other) == other


async def test_a_server_that_refuses_the_salt_still_answers(start):
    class Strict(OpenAiMock):
        def validate(self, body, prompts, limit):
            if "cache_salt" in body:
                raise Refusal(400, "Unrecognized request argument supplied: cache_salt")

    rig = await start()
    engine = await rig.attach(Strict())
    assert [(await rig.ask(**of("ann"), stream=each)).status for each in (True, False)] == [200] * 2
    assert ["cache_salt" in seen.body for seen in engine.generations] == [True, False, False]


async def test_both_legs_of_sglangs_native_route_get_the_salt(start):
    rig, rooms = await start(), Rooms()

    async def handler(request):
        return web.json_response({"text": "Hi", "meta_info": {"prompt_tokens": 1}})

    engines = [SglangMock(role, rooms) for role in ("prefill", "decode")]
    for engine in engines:
        engine.routes["/generate"] = handler
        await rig.attach(engine, role=engine.role)
    assert (await rig.ask("/generate", **of("ann"), text="Hello", cache_salt="own")).status == 200
    await until(lambda: all(engine.seen for engine in engines))
    (salt,) = {engine.seen[-1].body["cache_salt"] for engine in engines}
    assert salt != "own"
