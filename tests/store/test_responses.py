"""Stored responses through the HTTP API, across restarts and faults of the store."""

import asyncio
import base64
import json
import resource
import time
from pathlib import Path

import aiohttp
import openai
import psutil
import pytest

from control_plane.store.settings import SharingSettings
from data_plane.access.settings import TeamSettings
from tests.app.rig import Router
from tests.facade.translating import chat_engine, chat_of, events_of
from tests.harness.waiting import until
from tests.teams.rig import Traffic
from tests.teams.test_deletion import delete, found_on, met, put
from tokenplane.v1.usage_pb2 import GetUsageRequest

#: Everything that release 0.2.0 wrote to Valkey for three requests and a deletion. Never change it.
OLD_DATA = json.loads(Path(__file__).with_name("valkey_0_2_0.json").read_text())


async def hello(attempt):
    await attempt.send("Hello.")


def on_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("store.sqlite3*"))


async def test_a_default_router_survives_kill_and_a_disk_that_fails(processes):
    router = Router(processes)

    async def create(text, **fields):
        reply = await router.http("/v1/responses", {"model": "m", "input": text, **fields})
        assert reply.status == 200
        return reply.json

    async def status_of(response, method="GET"):
        url = f"http://127.0.0.1:{router.port}/v1/responses/{response['id']}"
        async with aiohttp.request(method, url) as reply:
            return reply.status

    async def store_is(state):
        return f"tokenplane_store_up {state}.0" in (await router.http("/metrics")).body

    await router.start("serve")
    try:
        await router.add("a")
        deleted, process = await create("delete me"), psutil.Process(router.process.pid)
        limits = process.rlimit(resource.RLIMIT_FSIZE)
        process.rlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        late = await create("x" * 300_000)
        assert (late["status"], late["store"], await status_of(late)) == ("completed", False, 200)
        await until(lambda: store_is(0))
        assert (await router.chat()).text and "the store cannot write" in router.process.output
        assert "store.sqlite3" in (await router.http("/api/v1/fleet")).body
        process.rlimit(resource.RLIMIT_FSIZE, limits)
        await until(lambda: store_is(1))

        acknowledged = [late]

        async def ask():
            try:
                acknowledged.append(await create("keep me", previous_response_id=late["id"]))
            except aiohttp.ClientError:
                assert is_killed
                await asyncio.sleep(0.01)

        is_killed = False
        async with Traffic(ask):
            assert await status_of(deleted, "DELETE") == 200
            is_killed = True
            router.process.kill()
        await router.process.exited()
        assert b"keep me" in on_disk(processes.folder)
        assert b"delete me" not in on_disk(processes.folder)
        router.port = Router(processes).port
        await router.start("serve")
        assert {await status_of(each) for each in acknowledged if each["store"]} == {200}
        assert await status_of(late) == 200
        await router.has_ready(1)
        assert await status_of(deleted) == 404
    finally:
        await router.close()


async def test_a_chain_takes_linear_space_even_if_it_keeps_declaring_tools(start_site, tmp_path):
    site = await start_site(sharing=SharingSettings(f"sqlite:{tmp_path}/store"))
    engine, body = await chat_engine(site, hello), {}
    for number in range(12):
        tool = {"type": "function", "name": f"tool_{number}", "parameters": {}}
        declared = {"type": "additional_tools", "role": "developer", "tools": [tool]}
        body["input"] = [declared, {"role": "user", "content": f"<turn {number}>"}]
        _, made = await site.call("POST", "/v1/responses", json=body)
        body["previous_response_id"] = made["id"]
    assert (len(chat_of(engine)["messages"]), len(chat_of(engine)["tools"])) == (23, 12)
    assert on_disk(tmp_path).count(b"<turn 0>") == 1


async def test_with_a_corrupt_database_a_conversation_goes_on_unstored(start_site, tmp_path):
    (tmp_path / "store.sqlite3").write_bytes(b"garbage" * 999)
    site = await start_site(sharing=SharingSettings(f"sqlite:{tmp_path}"))
    engine = await chat_engine(site, hello)
    first = (await events_of(site, "/v1/responses", {"input": "One"}))[-1]["response"]
    second = await site.openai.responses.create(input="Two", previous_response_id=first["id"])
    assert (first["status"], first["store"], second.store) == ("completed", False, False)
    assert [x["content"] for x in chat_of(engine)["messages"]] == ["One", "Hello.", "Two"]
    for call in (
        site.openai.responses.retrieve("resp_earlier"),
        site.openai.responses.create(input="Two", previous_response_id="resp_earlier"),
        site.openai.responses.delete(second.id),
    ):
        with pytest.raises(openai.InternalServerError, match=r"503.*not a database"):
            await call
    assert on_disk(tmp_path) == b"garbage" * 999


async def test_a_replica_that_was_down_deletes_its_copy_after_all_have_restarted(start, tmp_path):
    async def start_replica(name):
        return await start(sharing=SharingSettings(f"sqlite:{tmp_path}/{name}"))

    a, b = await start_replica("a"), await start_replica("b")
    facade = await a.remote(b)
    await met(a, b)
    await put(facade), await put(facade, "resp_kept")
    await a.server.stop()
    assert await delete(b)
    await b.server.stop()
    a, b = await start_replica("a"), await start_replica("b")
    await until(lambda: list(b.server.responses.tombstones))
    await a.remote(b)

    async def is_gone():
        return await found_on(a, b) == [False, False]

    await until(is_gone)
    assert await found_on(a, b, id="resp_kept") == [True, True]


async def test_what_0_2_0_wrote_to_valkey_opens(start_site, valkey, client):
    today, ids = time.strftime("%Y-%m-%d", time.gmtime()), OLD_DATA["ids"]
    for key, value in OLD_DATA["strings"].items():
        await client.set(key, base64.b64decode(value))
    (usage,) = OLD_DATA["hashes"].values()
    await client.hset(f"tokenplane:usage:{today}", mapping=usage)
    await client.expire(f"tokenplane:usage:{today}", 5000)
    site = await start_site(
        sharing=SharingSettings(valkey.url), api_key=("key=key,team=t",), team=(TeamSettings("t"),)
    )
    (row,) = (await site.fleet.admin.GetUsage(GetUsageRequest(days=2))).usage
    assert (row.day, row.team, row.model) == (today, "t", "org/model")
    assert (row.requests, row.prompt_tokens, row.output_tokens) == (3, 300, 60)
    assert 0 < await client.ttl(f"tokenplane:usage:{today}/{next(iter(usage))}") <= 5000
    engine, responses = await chat_engine(site, hello), site.openai.responses
    assert (await responses.retrieve(ids["first"])).output_text == "Hello."
    third = await responses.create(input="Three", previous_response_id=ids["second"])
    await responses.delete(ids["second"])
    await responses.create(input="Four", previous_response_id=third.id)
    said = [x["content"] for x in chat_of(engine)["messages"] if x["role"] == "user"]
    assert said == ["One", "Two", "Three", "Four"]
    for name in "deleted", "second":
        with pytest.raises(openai.NotFoundError):
            await responses.retrieve(ids[name])
