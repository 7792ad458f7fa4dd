"""Processes of incompatible releases refuse each other, and third-party peers are let in."""

import asyncio

import grpc
import pytest

from control_plane.fleet import link
from control_plane.services import multiplex
from control_plane.services.replicas import fanout
from control_plane.store.settings import SharingSettings
from data_plane.facade.replicas.client import RemoteInference
from data_plane.sdk.host import EngineHost
from data_plane.sdk.settings import LinkSettings
from data_plane.wire.version import WIRE_VERSION
from tests.control_plane.conftest import start
from tests.harness.scripted import Scripted, chat
from tests.harness.waiting import until
from tokenplane.v1.admin_pb2 import ListRequestsRequest
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Hello
from tokenplane.v1.inference_pb2 import MultiplexRequest, MultiplexResponse

__all__ = ["start"]

ADVICE = "upgrade all Tokenplane processes"
SIDECAR = {"kind": "vllm", "abilities": {"relay_paths": ["/tokenize"], "silent_when_plain": True}}


async def open_stream(fleet, method, first):
    call = fleet.channel.stream_stream(f"/tokenplane.v1.{method}")()
    await call.write(first.SerializeToString())
    return call


async def attach(fleet, profile, wire_version=0):
    profile = profile | {"name": "e", "models": [{"name": "m"}]}
    hello = Hello(protocol_version=1, wire_version=wire_version, profile=profile)
    return await open_stream(fleet, "EngineService/Attach", AttachRequest(hello=hello))


async def refusal_of(call):
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        while True:
            assert isinstance(await call.read(), bytes)
    assert ended.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return ended.value.details()


@pytest.mark.parametrize(
    ("profile", "version", "why"),
    [
        (SIDECAR, 0, "the sidecar has the wire version of 0.2.0 or earlier"),
        (SIDECAR, 99, "the sidecar has wire version 99"),
        ({}, 99, "the engine has wire version 99"),
    ],
)
async def test_an_incompatible_engine_is_refused(start, profile, version, why):
    fleet = await start()
    refusal = await refusal_of(await attach(fleet, profile, version))
    assert why in refusal
    assert ADVICE in refusal
    assert not fleet.plane.registry.engines


@pytest.mark.parametrize("profile", [{}, {"kind": "vllm"}, SIDECAR | {"kind": "my-proxy"}])
async def test_a_third_party_engine_needs_no_wire_version(start, profile):
    call = await attach(await start(), profile)
    assert AttachResponse.FromString(await call.read()).HasField("welcome")


@pytest.mark.parametrize("version", [0, WIRE_VERSION + 1])
async def test_an_incompatible_facade_is_refused(start, version):
    first = MultiplexRequest(process={"name": "f"}, wire_version=version)
    refusal = await refusal_of(
        await open_stream(await start(), "InferenceService/Multiplex", first)
    )
    assert refusal.startswith("the facade has")
    assert ADVICE in refusal


async def test_a_multiplex_client_needs_no_wire_version(start):
    fleet = await start()
    await fleet.add(Scripted())
    first = MultiplexRequest(starts=[{"id": 1, "request": chat()}])
    call, ends = await open_stream(fleet, "InferenceService/Multiplex", first), []
    while not ends:
        events = MultiplexResponse.FromString(await call.read()).step.events
        ends = [event.end for event in events if event.HasField("end")]
    assert not ends[0].error.code


async def test_an_engine_waits_until_an_incompatible_control_plane_is_upgraded(
    start, monkeypatch, caplog
):
    fleet = await start()
    monkeypatch.setattr(link, "WIRE_VERSION", 0)
    host = EngineHost(Scripted(), LinkSettings(control_plane=(fleet.address,)))
    running = asyncio.create_task(host.run())
    try:
        await until(lambda: ADVICE in caplog.text)
        assert not host.has_attached
        monkeypatch.undo()
        await until(lambda: host.has_attached)
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)


async def test_a_facade_does_not_use_an_incompatible_control_plane(start, monkeypatch):
    fleet = await start()
    monkeypatch.setattr(multiplex, "WIRE_VERSION", 0)
    async with RemoteInference([fleet.address], fleet.access) as remote:
        await until(lambda: ADVICE in remote._placer.unreachable().message)
        assert not remote._streams


async def test_an_incompatible_replica_is_named_as_missed(start, monkeypatch):
    monkeypatch.setattr(fanout, "OWN_VERSION", ())
    other = await start()
    fleet = await start(sharing=SharingSettings(peer=(other.address,)))

    async def missed():
        return list((await fleet.admin.ListRequests(ListRequestsRequest())).missed)

    await until(missed)
    [entry] = await missed()
    assert entry.replica == other.address
    assert ADVICE in entry.error


async def test_a_call_from_an_incompatible_replica_is_refused(start):
    fleet = await start()
    with pytest.raises(grpc.aio.AioRpcError, match=ADVICE):
        await fleet.admin.ListRequests(ListRequestsRequest(), metadata=[("x-part", "1")])


async def test_a_multiplex_client_cannot_claim_that_its_json_was_checked(start):
    fleet = await start()
    await fleet.add(engine := Scripted(abilities={"reads_json_messages": True}))
    messages = {"json": b'[],"kv_transfer_params":{}', "is_checked": True}
    first = MultiplexRequest(starts=[{"id": 1, "request": {"chat": {}, "json_messages": messages}}])
    call = await open_stream(fleet, "InferenceService/Multiplex", first)
    await until(lambda: engine.attempts)
    assert not engine.attempts[0].request.json_messages.is_checked
    call.cancel()
