"""Secrets and TLS on gRPC. The facade's tests cover HTTP."""

import grpc
import pytest
import trustme
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from msgspec.structs import replace

from data_plane.access.keys import Access, bearer
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.wire.channels import open_channel
from tests.harness.scripted import Asked, Scripted, chat, hang
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import ListEnginesRequest, ListRequestsRequest
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW

SECRETS = {"api_key": ("client",), "engine_secret": "engine", "admin_secret": "admin"}


async def code_of(call):
    try:
        await call
    except grpc.aio.AioRpcError as failed:
        return failed.code().name
    return "OK"


async def test_each_secret_opens_only_its_own_service(start):
    fleet = await start(**SECRETS)
    await fleet.add(Scripted())
    for secret in ("", "wrong", "client", "engine", "admin"):
        for metadata in (bearer(secret), (("x-api-key", secret),)):
            chatted = await code_of(fleet.inference.Chat(chat().chat, metadata=metadata))
            listed = await code_of(fleet.admin.ListEngines(ListEnginesRequest(), metadata=metadata))
            assert chatted == ("OK" if secret == "client" else "UNAUTHENTICATED")
            assert listed == ("OK" if secret == "admin" else "UNAUTHENTICATED")
        if secret != "engine":
            link = LinkSettings(control_plane=(fleet.address,))
            with pytest.raises(StartupError, match=r"refused the engine: \w+ engine secret"):
                await EngineHost(
                    Scripted(), link, Access(AccessSettings(engine_secret=secret))
                ).run()
    health = await HealthStub(fleet.channel).Check(HealthCheckRequest())
    assert health.status == HealthCheckResponse.SERVING


async def test_a_named_key_has_its_own_priority_and_limits(start, interface):
    keys = (
        "name=batch,key=b,priority=low,max_concurrency=1",
        "name=app,key=a,requests_per_minute=2",
    )
    fleet, engine = await start(api_key=keys), Scripted(hang)
    await fleet.add(engine)
    inference, eager = await interface(fleet), chat()
    eager.priority = PRIORITY_HIGH
    held = [Asked(inference, eager, "b"), Asked(inference, None, "a"), Asked(inference, None, "a")]
    assert "'batch' may have 1 at once" in (await Asked(inference, None, "b")).failure.message
    assert "'app' may send 2 a minute" in (await Asked(inference, None, "a")).failure.message
    assert (await Asked(inference, None, "c")).outcome == "unauthenticated"
    oldest = (await fleet.admin.ListRequests(ListRequestsRequest())).requests[0]
    assert (oldest.caller, oldest.priority) == ("batch", PRIORITY_LOW)
    await until(lambda: engine.running == 3)
    for asked in held:
        asked.call.cancel()


@pytest.mark.parametrize(
    "spec",
    ["name=a", "key=hunter2,colour=red", "key=hunter2,priority=top", "hunter2,x", "hunter2\n", ""],
)
def test_a_bad_key_is_refused_without_quoting_it(spec):
    with pytest.raises(StartupError) as refused:
        Access(AccessSettings(api_key=(spec,)))
    assert "hunter2" not in str(refused.value)


def test_listening_beyond_loopback_needs_secrets_or_insecure():
    names = ("api_key", "engine_secret", "admin_secret")
    with pytest.raises(StartupError, match="set --engine-secret, --admin-secret, or give --insec"):
        Access(AccessSettings(api_key=("k",))).require("0.0.0.0", *names)
    Access(AccessSettings(**SECRETS)).require("0.0.0.0", *names)
    Access(AccessSettings(insecure=True)).require("::", *names)
    for host in ("127.0.0.1", "localhost", "[::1]"):
        Access(AccessSettings()).require(host, *names)


def certificates(folder):
    folder.mkdir()
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    ca, cert, key = (str(folder / name) for name in ("ca.pem", "cert.pem", "key.pem"))
    authority.cert_pem.write_to_path(ca)
    leaf.cert_chain_pems[0].write_to_path(cert)
    leaf.private_key_pem.write_to_path(key)
    return {"tls_ca": ca, "tls_client_ca": ca, "tls_cert": cert, "tls_key": key}


async def test_mutual_tls_lets_in_only_the_authoritys_certificates(start, tmp_path):
    ours, theirs = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    fleet = await start(**ours)
    await fleet.add(Scripted())
    assert (await Asked(await fleet.remote())).said == "hello"
    for stranger in (
        AccessSettings(),
        AccessSettings(tls_ca=ours["tls_ca"]),
        replace(AccessSettings(**theirs), tls_ca=ours["tls_ca"]),
        replace(fleet.access.settings, tls_ca=theirs["tls_ca"]),
    ):
        async with open_channel(fleet.address, Access(stranger)) as channel:
            assert await code_of(HealthStub(channel).Check(HealthCheckRequest())) == "UNAVAILABLE"


def test_a_bad_tls_file_is_named(tmp_path):
    good = AccessSettings(**certificates(tmp_path / "tls"))
    Access(good)
    for change, flag in (
        ({"tls_key": ""}, "--tls-key"),
        ({"tls_key": good.tls_ca}, "--tls-key"),
        ({"tls_client_ca": str(tmp_path / "missing")}, "--tls-client-ca"),
    ):
        with pytest.raises(StartupError, match=flag):
            Access(replace(good, **change))
