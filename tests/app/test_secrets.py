"""Which secrets real processes generate, and where they send the ones they have."""

import json
import stat
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from data_plane.access.generated import ADMIN_SECRET, ENGINE_SECRET, with_generated_secrets
from data_plane.access.keys import bearer, local_secret
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.managed.resolved import ResolvedUpstream
from data_plane.sidecar.settings import SidecarSettings, UpstreamTable
from tests.app.rig import Router
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.rig import MODEL
from tests.teams.rig import publish
from tokenplane.v1.admin_pb2 import ListEnginesRequest
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub

ADMIN_PATHS = ("/api/v1/usage", "/api/v1/fleet", "/api/v1/events", "/metrics", "/config-info")
KEYED = AccessSettings(api_key=("client",))


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "state" / "tokenplane"


async def admin_statuses(router, secret):
    return {(await router.http(path, secret=secret)).status for path in ADMIN_PATHS}


async def test_api_keys_close_the_admin_routes_and_the_engine_port(router, folder):
    await router.start("up", "--simulated", "--api-key", "client")
    router.secret = (folder / ADMIN_SECRET).read_text().strip()
    assert router.secret not in router.process.output
    for name in ADMIN_SECRET, ENGINE_SECRET:
        assert stat.S_IMODE((folder / name).stat().st_mode) == 0o600
    assert await admin_statuses(router, "") == await admin_statuses(router, "client") == {401}
    assert await admin_statuses(router, router.secret) == {200}
    async with grpc.aio.insecure_channel(router.address) as channel:
        attach = channel.stream_stream("/tokenplane.v1.EngineService/Attach")
        for metadata in (), bearer("client"):
            listing = AdminServiceStub(channel).ListEngines(ListEnginesRequest(), metadata=metadata)
            for call in listing, attach(metadata=metadata):
                assert await call.code() == grpc.StatusCode.UNAUTHENTICATED

    assert (await router.chat(secret="client")).text
    await router.add("local")
    assert "local" in (await router.cli("status")).stdout
    link = f"http://127.0.0.1:{router.port}/dashboard#admin-secret={router.secret}\n"
    assert (await router.cli("dashboard")).stdout == link


async def test_the_first_key_closes_a_running_router_and_its_replica(router, folder, tmp_path):
    publish(config := tmp_path / "tokenplane.toml", "")
    other = Router(router.processes)
    await router.start("serve", "--config", config, "--workers", 1)
    await other.start("serve", "--config", config, "--peer", router.address)
    await router.add("early")
    assert not (folder / ADMIN_SECRET).exists()
    assert await admin_statuses(router, "") == {200}

    async def is_closed():
        replies = [await each.http("/v1/models", secret="") for each in (router, other)]
        return {reply.status for reply in replies} == {401}

    async def sees_both_replicas():
        return len((await other.http("/api/v1/fleet")).json["replicas"]) == 2

    publish(config, 'api_key = ["client"]')
    await until(is_closed)
    assert await admin_statuses(router, "") == await admin_statuses(other, "") == {401}
    router.secret = other.secret = (folder / ADMIN_SECRET).read_text().strip()
    await until(sees_both_replicas)
    assert (await router.chat(secret="client")).engine == "early"
    await router.add("late")


async def test_a_separate_facade_finds_the_generated_secret(router, processes, tmp_path):
    await router.start("serve", "--api-key", "client", "--state-dir", own := tmp_path / "own")
    router.secret = (own / ADMIN_SECRET).read_text().strip()
    await router.add("local", state_dir=str(own))
    assert "--state-dir" in (await router.cli("status")).stderr
    assert "local" in (await router.cli("status", "--state-dir", own)).stdout
    flags = ("--port", port := free_port(), "--control-plane", router.address, "--state-dir", own)
    await processes.tokenplane("facade", *flags).says("listening")

    async def answers():
        return (await router.chat(port=port, secret="client")).status == 200

    await until(answers)
    assert (await router.chat(port=port, secret="")).status == 401
    assert (await router.http("/api/v1/usage", port=port, secret="client")).status == 401


def test_processes_that_start_together_get_the_same_secrets():
    with ThreadPoolExecutor(8) as pool:
        (settings,) = set(pool.map(with_generated_secrets, [KEYED] * 8))
    assert len({"", settings.admin_secret, settings.engine_secret}) == 3


def test_nothing_is_generated_without_keys_or_with_explicit_secrets(folder):
    explicit = AccessSettings(api_key=("client",), admin_secret="a", engine_secret="e")
    for settings in AccessSettings(), explicit:
        assert with_generated_secrets(settings) == settings
    assert not folder.exists()


def test_insecure_leaves_only_the_engine_port_open():
    settings = with_generated_secrets(AccessSettings(api_key=("client",), insecure=True))
    assert settings.admin_secret and not settings.engine_secret


def test_a_secret_file_that_others_can_read_is_refused(folder):
    with_generated_secrets(KEYED)
    (folder / ADMIN_SECRET).chmod(0o644)
    with pytest.raises(StartupError, match=r"other users have access.*--admin-secret"):
        with_generated_secrets(KEYED)


def test_a_generated_secret_is_sent_only_to_this_machine():
    secret = with_generated_secrets(KEYED).admin_secret
    for address in "127.0.0.1:1", "[::1]:1", "localhost:1", "unix:/run/router":
        assert local_secret(ADMIN_SECRET, address, "") == secret
    for address in "192.0.2.1:1", "router.example:1":
        assert local_secret(ADMIN_SECRET, address, "") == ""


async def test_each_upstream_gets_only_the_key_that_was_named_for_it(router, http_engine):
    named, fleet, keyless = [await http_engine() for _ in range(3)]
    tables = [
        f'{{url = "{named.url}", key_env = "OPENAI_API_KEY"}}',
        fleet.url,
        f'{{url = "{keyless.url}", key = ""}}',
    ]
    await router.start(
        *("serve", "--policy", "round_robin", "--upstream", *tables),
        env={"OPENAI_API_KEY": "costly", "TOKENPLANE_UPSTREAM_API_KEY": "fleet"},
    )
    await router.has_ready(3)
    for _ in tables:
        await router.chat()
    sent = [each.requests[-1][1].get("authorization") for each in (named, fleet, keyless)]
    assert sent == ["Bearer costly", "Bearer fleet", None]
    assert "costly" not in (await router.http("/config-info")).body


@pytest.mark.parametrize(
    ("is_another_listed", "flags", "expected"),
    [
        (False, (), None),
        (False, ("--upstream-api-key", "fleet"), "Bearer fleet"),
        (True, ("--upstream-api-key", "fleet"), None),
        (True, ("--upstream-api-key", "fleet", "--registered-api-key", "own"), "Bearer own"),
    ],
)
async def test_the_key_of_a_registered_engine(
    router, http_engine, is_another_listed, flags, expected
):
    listed = ("--upstream", (await http_engine()).url) if is_another_listed else ()
    allowed = ("--allow-register", "127.0.0.1/32")
    await router.start("serve", *allowed, *listed, *flags, env={"OPENAI_API_KEY": "costly"})
    await (engine := FastDeployMock()).start()
    try:
        assert (await router.http("/register", json.loads(engine.registration()))).status == 200
        await router.has_ready(1 + is_another_listed)
        assert (await router.chat(model=MODEL)).text
        assert {seen.headers.get("authorization") for seen in engine.seen} == {expected}
    finally:
        await engine.stop()


def test_key_env_must_name_a_variable_that_is_set():
    table = UpstreamTable("http://127.0.0.1:1", key_env="sk-written-here-by-mistake")
    with pytest.raises(StartupError, match="key_env of http://") as refusal:
        ResolvedUpstream.of(table, SidecarSettings(), LinkSettings())
    assert "sk-" not in str(refusal.value)
