"""The routes of the programs that Tokenplane replaces."""

import json
from types import SimpleNamespace

import pytest

from data_plane.contract.failure import Failure
from tests.facade.engines import Obedient, Scripted, stay_silent
from tests.facade.wire import ASK, CHAT
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

REGISTRATION = {"role": "mixed", "host_ip": "127.0.0.1", "port": 1}


async def test_health_is_200_with_no_engine(site):
    assert await site.get("/health") == (200, {"status": "ok"})


@pytest.mark.parametrize(
    ("method", "path"), [("GET", "/ready"), ("GET", "/ping"), ("POST", "/ping")]
)
async def test_ready_and_ping_are_200_only_while_a_model_can_be_served(site, method, path):
    assert (await site.call(method, path))[0] == 503
    await site.add(Scripted())
    assert (await site.call(method, path))[0] == 200


async def test_registered_number_and_healthcheck_count_engines(site):
    for role in "ROLE_MIXED", "ROLE_MIXED", "ROLE_DECODE":
        await site.add(Scripted(role=role))
    assert await site.get("/registered_number") == (200, {"mixed": 2, "prefill": 0, "decode": 1})
    assert await site.get("/healthcheck") == (200, {"status": "ok", "server_instances": 3})


async def test_load_has_the_count_and_the_routes(site):
    engine = await site.add(Scripted(stay_silent))
    client = await site.connect(ASK)
    await until(lambda: engine.running)
    _, load = await site.get("/load")
    assert load["server_load"] == 1
    assert {"path": CHAT, "methods": ["POST"], "tags": ["OpenAI"]} in load["routes"]
    assert all(route["path"].startswith("/v1") for route in load["routes"])
    client.close()
    await site.idle()
    assert (await site.get("/load"))[1]["server_load"] == 0


async def test_health_generate_generates_and_fails_when_that_fails(site):
    async def crash(attempt):
        raise Failure(REASON_ENGINE_FAILED, "out of memory")

    assert (await site.get("/health_generate"))[0] == 503
    engine = await site.add(Scripted())
    assert (await site.get("/health_generate"))[0] == 200
    assert engine.attempts
    await site.add(Scripted(crash), name="broken")
    status, body = await site.get("/health_generate")
    assert (status, body["error"]["message"]) == (503, "broken: out of memory")


async def test_metrics_are_prometheus_text(start_site):
    site = await start_site(metrics=lambda: "tokenplane_engines 0\n")
    async with site.http.get("/metrics") as response:
        assert response.content_type == "text/plain"
        assert await response.text() == "tokenplane_engines 0\n"


async def test_config_info_gives_the_settings(start_site):
    site = await start_site(max_concurrency=7)
    assert (await site.get("/config-info"))[1]["max_concurrency"] == 7


async def test_clear_load_weight_then_update_model_weight(site):
    engine = await site.add(Obedient(), name="one")
    assert await site.get("/clear_load_weight") == (200, {"status": "ok", "engines": ["one"]})
    assert (await site.get("/ping"))[0] == 503
    assert (await site.get("/update_model_weight"))[0] == 200
    assert (await site.get("/ping"))[0] == 200
    assert engine.commands[:2] == ["clear_weights", "update_weights"]


@pytest.mark.parametrize("path", ["/clear_load_weight", "/update_model_weight"])
async def test_an_engine_that_cannot_change_its_weights_is_named(site, path):
    await site.add(Scripted(), name="fixed")
    status, body = await site.get(path)
    assert status == 400
    assert body["error"]["message"].startswith("fixed: ")


async def test_reset_scheduler_succeeds_and_names_the_caches_left(site):
    engine = await site.add(Obedient(), name="cleared")
    await site.add(Scripted(), name="stubborn")
    status, text = await site.call("POST", "/controller/reset_scheduler")
    assert (status, engine.commands) == (200, ["clear_cache"])
    assert "stubborn" in text


async def test_scheduler_resets_and_passes_shards_on(site):
    engine = await site.add(Obedient(kind="fastdeploy"))
    change = {"reset": True, "load_shards_num": 4, "reallocate_shard": True}
    status, body = await site.call("POST", "/controller/scheduler", json=change)
    assert (status, body["error"]["code"]) == (200, 0)
    assert engine.commands == [(4, True), "clear_cache"]


@pytest.mark.parametrize(("shards", "why"), [(4, "FastDeploy"), ("four", "load_shards_num")])
async def test_shards_that_cannot_be_set_get_400_with_the_reason(site, shards, why):
    await site.add(Scripted())
    status, body = await site.call(
        "POST", "/controller/scheduler", json={"load_shards_num": shards}
    )
    assert status == 400
    assert why in body["error"]["message"]


async def test_metrics_port_and_controller_port_move_their_routes(start_site):
    site = await start_site(metrics_port=0, controller_port=0)
    routes = [
        ("GET", "/metrics", "metrics_port"),
        ("GET", "/config-info", "metrics_port"),
        ("POST", "/controller/reset_scheduler", "controller_port"),
        ("GET", "/v1/models", "port"),
    ]
    for method, path, home in routes:
        for name, port in site.server.ports.items():
            status, _ = await site.call(method, f"http://127.0.0.1:{port}{path}")
            assert status == (200 if name == home else 404)
    assert len(site.server.ports) == 3


async def test_register_answers_as_fastdeploys_router_does(start_site):
    registered = []

    async def register(text):
        if json.loads(text)["role"] != "mixed":
            raise Failure.invalid("no such role")
        registered.append(json.loads(text))

    sidecars = SimpleNamespace(may_change=True, register=register)
    site = await start_site(allow_register=("127.0.0.0/8",), admin_secret="s", sidecars=sidecars)
    assert await site.call("POST", "/register", json=REGISTRATION) == (200, {"status": "success"})
    assert registered == [REGISTRATION]
    assert await site.call("POST", "/register", json={"role": 1}) == (
        400,
        {"detail": "no such role"},
    )
    assert (await site.call("POST", "/register", data=b"\xff"))[0] == 400


@pytest.mark.parametrize("networks", [(), ("192.0.2.0/24",)])
async def test_register_is_closed_to_callers_outside_the_networks(start_site, networks):
    site = await start_site(allow_register=networks)
    forged = {"x-forwarded-for": "192.0.2.1"}
    status, body = await site.call("POST", "/register", json=REGISTRATION, headers=forged)
    assert status == 403
    assert "--allow-register" in body["detail"]
