"""Finding an engine, reaching it, and knowing whether it is well."""

import asyncio
import ssl
from types import SimpleNamespace

import pytest
import trustme
from aiohttp import web

from data_plane.contract.failure import StartupError
from data_plane.sidecar.engines.sglang.discovery import SglangLoad
from data_plane.sidecar.upstream.address import Address
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.openai import (
    CONTEXT,
    MODEL,
    OpenAiMock,
    event,
    forever,
    hang_up,
    open_stream,
)
from tests.sidecar.mocks.sglang import SglangMock
from tests.sidecar.mocks.vllm import VllmMock
from tokenplane.v1.profile_pb2 import Load

OFTEN = {"probe_interval": 0.02}


async def probed(engine, times):
    before = engine.paths.count("/health")
    await until(lambda: engine.paths.count("/health") >= before + times)


@pytest.mark.parametrize(
    ("kind", "dialect", "capacity", "load"),
    [
        (VllmMock, "vllm", 0, Load(running=2, waiting=1, kv_usage=0.25)),
        (SglangMock, "sglang", 48, Load(running=4, kv_usage=0.5)),
        (FastDeployMock, "fastdeploy", 0, None),
        (OpenAiMock, "openai", 0, None),
    ],
)
async def test_the_sidecar_finds_dialect_limits_and_load(rig, kind, dialect, capacity, load):
    engine = await rig.attach(kind(), **OFTEN)
    seen = rig.seen_as(engine)
    assert (seen.profile.kind, seen.profile.capacity) == (dialect, capacity)
    assert [(each.name, each.context_limit) for each in seen.profile.models] == [(MODEL, CONTEXT)]
    await probed(engine, 3)
    await until(lambda: load is None or seen.load == load)
    assert not seen.condition.trouble


@pytest.mark.parametrize("missing", ["/health", "/v1/models"])
async def test_a_missing_route_is_a_missing_feature(rig, missing):
    engine = OpenAiMock()
    del engine.routes[missing]
    await rig.attach(engine, served_model_name=(MODEL,))
    assert (await rig.ask()).status == 200


async def test_the_sidecar_waits_for_an_engine_that_is_not_up_and_then_still_loading(rig):
    engine, loaded = VllmMock(), False
    engine.port = free_port()
    engine.url = f"http://127.0.0.1:{engine.port}"

    async def health(request):
        return web.Response(status=200 if loaded else 503)

    engine.routes["/health"] = health
    attaching = asyncio.create_task(rig.attach(engine, **OFTEN))
    await asyncio.sleep(0)
    await rig.serve(engine)
    await probed(engine, 3)
    assert not attaching.done()
    loaded = True
    await attaching
    assert (await rig.ask()).status == 200


async def test_a_wrong_key_says_what_to_do(rig):
    with pytest.raises(StartupError, match="--upstream-api-key"):
        await rig.attach(OpenAiMock(key="right"), upstream_api_key="wrong")


async def test_a_new_adapter_becomes_a_model_with_its_parents_limit(rig):
    engine = await rig.attach(SglangMock(), **OFTEN)
    engine.models.append({"id": "lora", "parent": MODEL, "max_model_len": None})
    adapter = await until(lambda: rig.seen_as(engine).models.get("lora"))
    assert (adapter.parent, adapter.context_limit) == (MODEL, CONTEXT)
    assert (await rig.ask(model="lora")).json["model"] == "lora"
    engine.models.pop()
    await until(lambda: "lora" not in rig.seen_as(engine).models)


async def test_a_refused_connection_is_trouble_at_once_and_the_engine_returns_by_itself(rig):
    engine = await rig.attach(VllmMock(), probe_interval=3600)
    await engine.stop()
    async with rig.asking() as waiting:
        await until(lambda: "cannot be reached" in rig.seen_as(engine).condition.trouble)
        successor = SglangMock()
        successor.port = engine.port
        await rig.serve(successor)
        assert (await waiting).status == 200
    assert rig.seen_as(engine).profile.kind == "sglang"


async def test_slow_probes_do_not_eject_an_engine_that_makes_progress(rig):
    engine = await rig.attach(OpenAiMock(), **OFTEN, probe_timeout=0.4, probe_failures=2)
    tick, finish = asyncio.Event(), asyncio.Event()
    choice = {"index": 0, "delta": {"content": "a"}}

    async def slow_health(request):
        tick.set()
        await forever()

    async def streams(request):
        stream = await open_stream(request)
        engine.routes["/health"] = slow_health
        for _ in range(3):
            await stream.write(event({"choices": [choice]}))
            tick.clear()
            await tick.wait()
            troubles.append(rig.seen_as(engine).condition.trouble)
        await finish.wait()
        await stream.write(event({"choices": [choice | {"finish_reason": "stop"}]}))
        return stream

    troubles = []
    engine.on_generate(streams)
    async with rig.asking(stream=True) as client:
        await until(lambda: len(troubles) == 3 and rig.seen_as(engine).condition.trouble)
        assert not any(troubles)
        finish.set()
        assert (await client).choices == [("a" * 4, "stop")]
    engine.routes["/health"] = engine.health
    await until(lambda: not rig.seen_as(engine).condition.trouble)


async def test_mistakes_and_busy_replies_do_not_eject_an_engine(rig):
    engine = await rig.attach(VllmMock())
    for status in (400, 429, 503):
        engine.refuse(status, "not now")
        replies = await asyncio.gather(*(rig.ask() for _ in range(50)))
        assert {reply.status for reply in replies} == {status}
    engine.on_generate(engine.generate)
    assert (await rig.ask()).status == 200


async def test_a_busy_engines_request_goes_elsewhere(rig):
    busy, _ = await rig.attach(VllmMock()), await rig.attach(VllmMock())
    busy.refuse(429, "queue full")
    assert {
        (await rig.ask(messages=[{"role": "user", "content": str(n)}])).status for n in range(6)
    } == {200}
    assert busy.seen


async def test_a_pooled_connection_that_the_engine_closed_is_no_fault(start_rig):
    rig = await start_rig(max_retries=1)
    engine, used = await rig.attach(OpenAiMock(), probe_interval=3600), set()

    async def one_request_a_connection(request):
        if request.transport in used:
            return hang_up(request)
        used.add(request.transport)
        return await engine.generate(request)

    engine.on_generate(one_request_a_connection)
    assert [(await rig.ask()).status for _ in range(6)] == [200] * 6
    assert len(engine.seen) > 6


async def test_no_pool_caps_the_requests_or_holds_up_the_probes(rig):
    engine, all_open = await rig.attach(OpenAiMock(), **OFTEN), asyncio.Event()

    async def waits_for_all(request):
        await all_open.wait()
        return await engine.generate(request)

    engine.on_generate(waits_for_all)
    replies = asyncio.gather(*(rig.ask() for _ in range(150)))
    await until(lambda: engine.running == 150)
    await probed(engine, 2)
    all_open.set()
    assert {reply.status for reply in await replies} == {200}


async def test_proxy_variables_are_ignored(rig, monkeypatch):
    proxy = await rig.serve(OpenAiMock())
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    await rig.attach(OpenAiMock())
    assert (await rig.ask()).status == 200
    assert not proxy.paths


async def test_an_engine_on_a_unix_socket(rig, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "engine"
    await rig.attach(await rig.serve(VllmMock(), socket_path=path))
    assert (await rig.ask(stream=True)).choices[0][1] == "stop"


async def test_an_engine_behind_mutual_tls(rig, tmp_path):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    own = authority.issue_cert("sidecar.test").private_key_and_cert_chain_pem
    own.write_to_path(cert := str(tmp_path / "cert.pem"))
    engine = await rig.serve(VllmMock(), tls=context)
    await rig.attach(engine, upstream_tls_ca=ca, upstream_tls_cert=cert)
    assert (await rig.ask()).status == 200


def test_the_default_name_is_stable_and_belongs_to_one_engine():
    spellings = ["http://a:81", "a:81", "http://a:81/", "http://a:81/v1/"]
    assert len({Address.parse(each).engine_name for each in spellings}) == 1
    others = ["a:81", "a:82", "b:81", "a:81/x", "/run/a", "unix:/run/b", "ipc:///run/c", "[::1]:81"]
    names = {Address.parse(each).engine_name for each in others}
    assert len(names) == len(others)
    assert not any("/" in name for name in names)


@pytest.mark.parametrize(
    "url", ["", "ftp://a", "http://", "a:port", "a:99999", "a b", "u:secret@a"]
)
def test_a_bad_address_is_refused_without_quoting_a_password(url):
    with pytest.raises(StartupError) as refusal:
        Address.parse(url)
    assert "secret" not in str(refusal.value)


async def test_an_engine_that_starts_to_refuse_the_key_is_unhealthy_with_the_reason(rig):
    engine = await rig.attach(VllmMock(), **OFTEN)
    engine.routes["/v1/models"] = lambda request: asyncio.sleep(0, web.Response(status=401))
    await until(lambda: "--upstream-api-key" in rig.seen_as(engine).condition.trouble)
    engine.routes["/v1/models"] = engine.list_models
    assert (await rig.ask()).status == 200


async def test_an_engine_that_comes_to_list_an_unusable_name_is_unhealthy_with_the_reason(rig):
    engine = await rig.attach(VllmMock(), **OFTEN)
    engine.models.append({"id": "x" * 300})
    await until(lambda: "1 to 256 printable" in rig.seen_as(engine).condition.trouble)
    engine.models.pop()
    assert (await rig.ask()).status == 200


async def test_no_upstream_ends_the_router(rig, processes):
    good, locked = await rig.serve(VllmMock()), await rig.serve(OpenAiMock(["b"], key="secret"))
    odd = await rig.serve(OpenAiMock(["x" * 300]))
    url = f"http://127.0.0.1:{free_port()}"
    router = processes.tokenplane(
        *("serve", "--port", url.rpartition(":")[2], "--grpc-port", 0, "--probe-interval", 0.05),
        *("--upstream", good.url, locked.url, odd.url),
    )
    await router.says("is listening")

    async def troubles():
        async with rig.http.get(f"{url}/api/v1/engines") as reply:
            engines = (await reply.json())["engines"]
        return len(engines) == 3 and sorted(each["condition"]["trouble"] for each in engines)

    nothing, name, key = await until(troubles)
    assert (nothing, "1 to 256" in name, "--upstream-api-key" in key) == ("", True, True)
    assert (await rig.ask(engine=SimpleNamespace(url=url))).status == 200
    locked.key = ""
    assert (await until(lambda: _answered(rig, url, "b"))).json["model"] == "b"


async def _answered(rig, url, model):
    reply = await rig.ask(engine=SimpleNamespace(url=url), model=model)
    return reply.status == 200 and reply


def test_series_that_count_the_same_requests_again_are_not_added_up():
    metrics = """
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 3.0
sglang:num_running_reqs{dp_rank="0",priority="5",tp_rank="0"} 2.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 3.0
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="0"} 1.0
"""
    assert SglangLoad.gauges.read(metrics) == Load(
        running=4, ranks=[{"running": 3}, {"running": 1}]
    )
