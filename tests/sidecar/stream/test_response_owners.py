"""A response that an engine stores belongs to its team on every replica, also after a restart."""

import json

import pytest

from control_plane.settings import RouteSettings
from data_plane.access.settings import TeamSettings
from tests.harness.scripted import Asked
from tests.sidecar.mocks.storing import StoringMock
from tokenplane.v1.request_pb2 import RelayRequest, Request

PATH = "/v1/responses"
KEYS = {"api_key": ("mine", "other"), "admin_secret": "admin"}
MINE, OTHER = ({"authorization": f"Bearer {key}"} for key in ("mine", "other"))


async def replica(start_rig, *engines, **settings):
    """A new router with new sidecars, which is both a second replica and a restart."""
    rig = await start_rig(**settings)
    for engine in engines:
        await rig.attach(engine)
    return rig


async def create(rig, headers, previous=None, **body):
    body = {"input": "Hi", "previous_response_id": previous} | body
    return await rig.ask(PATH, headers=headers, **body)


async def call(rig, method, path, headers):
    async with rig.http.request(method, f"{rig.url}{PATH}/{path}", headers=headers) as reply:
        return reply.status, await reply.json()


@pytest.mark.parametrize("is_new_replica", [False, True])
async def test_only_the_owner_reaches_a_response(start_rig, is_new_replica):
    engine = StoringMock()
    rig = await replica(start_rig, engine, **KEYS)
    id = (await create(rig, MINE)).json["id"]
    [engine_id] = engine.stored
    if is_new_replica:
        rig = await replica(start_rig, engine, **KEYS)
    suffix = (await create(rig, OTHER)).json["id"][len(engine_id) :]
    for guess in (id, engine_id, engine_id + suffix):
        assert (await create(rig, OTHER, guess)).status == 404
        for method, end in (("GET", ""), ("DELETE", ""), ("POST", "/cancel")):
            assert (await call(rig, method, guess + end, OTHER))[0] == 404
    assert not any(engine_id in path for path in engine.paths)
    for method, end in (("GET", ""), ("DELETE", ""), ("POST", "/cancel")):
        _, found = await call(rig, method, id + end, MINE)
        assert (found["id"], found["by"]) == (id, f"{method} {PATH}/{engine_id}{end}")
    second = (await create(rig, MINE, id)).json
    assert (second["turns"], second["previous_response_id"]) == (2, id)
    assert (await call(rig, "GET", second["id"], MINE))[1]["previous_response_id"] == id


async def test_a_new_replica_finds_the_engine_among_several_models(start_rig):
    engines = [StoringMock(models=(model,)) for model in "aaaabbbb"]
    route = (RouteSettings("both", split={"a": 1_000_000, "b": 1}),)
    rig = await replica(start_rig, engines[-1], **KEYS)
    id = (await create(rig, MINE, model="b")).json["id"]
    rig = await replica(start_rig, *engines, route=route, facade={"agent_apis": "relay"}, **KEYS)
    assert (await call(rig, "GET", id, MINE))[1]["id"] == id
    assert (await create(rig, MINE, id, model="both")).json["turns"] == 2


async def test_a_team_that_may_use_only_a_route_reaches_its_response(start_rig):
    rig = await replica(
        start_rig,
        StoringMock(models=("a",)),
        route=(RouteSettings("public", split={"a": 1}),),
        team=(TeamSettings("red", models=("public",)),),
        api_key=("key=mine,team=red", "other"),
        admin_secret="admin",
        facade={"agent_apis": "relay"},
    )
    id = (await create(rig, MINE, model="public")).json["id"]
    assert (await call(rig, "GET", id, MINE))[1]["id"] == id
    assert (await call(rig, "GET", id, OTHER))[0] == 404
    assert (await create(rig, MINE, id, model="public")).json["turns"] == 2
    assert (await create(rig, MINE, id, model="a")).status == 404


async def test_without_keys_ids_are_the_engines_and_work_on_a_new_replica(start_rig):
    engines = [StoringMock(), StoringMock()]
    id = (await create(await replica(start_rig, engines[1]), None)).json["id"]
    rig = await replica(start_rig, *engines)
    assert list(engines[1].stored) == [id]
    assert (await call(rig, "GET", id, None))[1]["id"] == id
    assert (await call(rig, "GET", "resp_none", None))[0] == 404


async def test_a_stream_has_the_signed_id_and_is_otherwise_unchanged(start_rig):
    engine = StoringMock()
    rig = await replica(start_rig, engine, **KEYS)
    first = (await create(rig, MINE)).json["id"]
    text = json.dumps({"id": next(iter(engine.stored))})
    reply = await create(rig, MINE, first, stream=True, input=text)
    created, completed = (chunk["response"] for chunk in reply.chunks)
    assert created == completed and reply.raw.startswith(b"event: response.created\ndata: {")
    assert (created["previous_response_id"], created["input"]) == (first, text)
    assert (await create(rig, MINE, created["id"])).json["turns"] == 3


async def test_a_client_cannot_choose_another_teams_id_for_its_response(start_rig):
    engine = StoringMock()
    rig = await replica(start_rig, engine, **KEYS)
    id = (await create(rig, MINE, input="Mine")).json["id"]
    [engine_id] = engine.stored
    assert engine_id not in (await create(rig, OTHER, request_id=engine_id)).json["id"]
    assert (await call(rig, "GET", id, MINE))[1]["input"] == "Mine"


async def test_a_body_cannot_name_a_response_that_the_router_has_not_checked(start_rig):
    engine = StoringMock()
    rig = await replica(start_rig, engine, **KEYS)
    await create(rig, MINE)
    body = json.dumps({"input": "Hi", "previous_response_id": next(iter(engine.stored))})
    request = Request(relay=RelayRequest(path=PATH, body=body.encode()))
    asked = await Asked(rig.fleet.server.inference, request, "other")
    assert (asked.outcome, len(engine.stored)) == ("invalid_request", 1)
