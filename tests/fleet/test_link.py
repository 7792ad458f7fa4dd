"""Links over real gRPC, with the ways in which grpc.aio is known to fail."""

import asyncio
import signal
import sys

import aiohttp
import grpc
import pytest

from data_plane.contract.failure import StartupError
from data_plane.wire import channels
from tests.harness.fleet import Fleet
from tests.harness.processes import ROOT, free_port
from tests.harness.relay import Relay
from tests.harness.scripted import Asked, Scripted, chat, counted, counting, greet, hang
from tests.harness.waiting import until
from tokenplane.v1.engine_pb2 import AttachRequest, Hello
from tokenplane.v1.inference_pb2_grpc import InferenceServiceStub
from tokenplane.v1.profile_pb2 import ROLE_DECODE, Model, Profile
from tokenplane.v1.step_pb2 import Event, Step

ECHO = ROOT / "examples" / "echo_engine.py"


async def raw_link(fleet, name="raw", version=1, model="raw", **profile):
    call = fleet.channel.stream_stream("/tokenplane.v1.EngineService/Attach")()
    profile = Profile(name=name, models=[Model(name=model)], **profile)
    hello = Hello(protocol_version=version, profile=profile)
    await call.write(AttachRequest(hello=hello).SerializeToString())
    return call


async def read_to_the_end(call):
    with pytest.raises(grpc.aio.AioRpcError) as ended:
        while True:
            assert isinstance(await call.read(), bytes)
    return ended.value


def ping_every(monkeypatch, milliseconds, timeout):
    options = dict(channels._CHANNEL) | {"grpc.keepalive_time_ms": milliseconds}
    options |= {"grpc.keepalive_timeout_ms": timeout, "grpc.http2.ping_timeout_ms": timeout}
    monkeypatch.setattr(channels, "_CHANNEL", tuple(options.items()))


@pytest.mark.parametrize(
    ("hello", "why"), [({"version": 2}, "protocol_version 1, not 2"), ({"name": "a\nb"}, "names")]
)
async def test_a_refused_hello_keeps_its_reason(start, hello, why):
    call = await raw_link(await start(), **hello)
    assert why in (await read_to_the_end(call)).details()


async def test_a_refusal_that_races_the_engines_writes_keeps_its_reason(start):
    class Chatty(Scripted):
        async def watch(self, report):
            report.stored(range(500_000))

    with pytest.raises(StartupError, match="--splitwise"):
        await (await start(splitwise=True)).add(Chatty())


@pytest.mark.parametrize(
    "frame",
    [
        b"\xff\xff\xff",
        AttachRequest(step=Step(ids=[1, 2], texts=["a"])).SerializeToString(),
        AttachRequest(step=Step(events=[Event(position=7)])).SerializeToString(),
    ],
)
async def test_a_malformed_frame_ends_only_its_link(start, frame):
    fleet, go_on = await start(), asyncio.Event()
    await fleet.add(Scripted(counting(stop_at=5, then=lambda _: go_on.wait())), name="good")
    asked = Asked(fleet.server.inference, chat(model="m"))
    call = await raw_link(fleet)
    # Attempt 1 is open, but on the other link.
    await call.write(
        AttachRequest(step=Step(ids=[1], texts=["!"], token_ids=[0])).SerializeToString()
    )
    await call.write(frame)
    assert "malformed frame" in (await read_to_the_end(call)).details()
    go_on.set()
    assert ((await asked).said, list(fleet.plane.registry.engines)) == (counted(), ["good"])


async def test_a_name_attached_anew_leaves_one_entry_with_the_new_attributes(start):
    fleet = await start()
    old = await raw_link(fleet, model="old")
    await old.read()
    new = await raw_link(fleet, model="new", role=ROLE_DECODE)
    assert (await read_to_the_end(old)).code() == grpc.StatusCode.ALREADY_EXISTS
    assert list(fleet.plane.registry.pools) == ["new"]
    assert fleet.plane.registry.engines["raw"].role == ROLE_DECODE
    new.cancel()


async def test_fifty_attempts_share_a_stream_whose_peer_reads_slowly(start):
    go = asyncio.Event()

    async def wordy(attempt):
        await go.wait()
        for _ in range(100):
            await attempt.send("x" * 2000)

    fleet, engine = await start(), Scripted(wordy)
    async with Relay(fleet.port) as relay:
        await fleet.add(engine, control_plane=(relay.address,))
        everyone = [Asked(fleet.server.inference) for _ in range(50)]
        await until(lambda: engine.running == 50)
        relay.forwarding.clear()
        go.set()
        await until(lambda: not engine.running)
        relay.forwarding.set()
        assert {len((await asked).said) for asked in everyone} == {200_000}
        assert relay.connections == 1


async def test_pings_on_a_quiet_link_draw_no_goaway(start, monkeypatch):
    fleet = await start(heartbeat_timeout=1000)
    ping_every(monkeypatch, 100, timeout=10_000)
    async with Relay(fleet.port) as relay:
        await fleet.add(Scripted(), control_plane=(relay.address,))
        before = relay.packets_up
        await until(lambda: relay.packets_up > before + 8)
        assert ((await Asked(fleet.server.inference)).said, relay.connections) == ("hello", 1)


async def test_both_ends_notice_a_silent_partition(start, monkeypatch):
    fleet, engine = await start(heartbeat_timeout=1.5), Scripted(hang)
    ping_every(monkeypatch, 200, timeout=1500)
    async with Relay(fleet.port) as relay:
        await fleet.add(engine, control_plane=(relay.address,))
        asked = Asked(fleet.server.inference)
        await until(lambda: engine.running)
        relay.forwarding.clear()
        await until(lambda: not fleet.plane.registry.engines and not engine.running)
        engine.script = greet
        relay.forwarding.set()
        assert (await asked).said == "hello"


async def test_a_frozen_engine_is_noticed_by_heartbeat_and_returns(start, processes):
    fleet = await start(heartbeat_timeout=1)
    echo = processes.start(sys.executable, ECHO, env={"TOKENPLANE_CONTROL_PLANE": fleet.address})
    await until(lambda: fleet.plane.registry.engines)
    echo.send_signal(signal.SIGSTOP)
    await until(lambda: not fleet.plane.registry.engines)
    echo.send_signal(signal.SIGCONT)
    assert (await Asked(fleet.server.inference, chat("back again"))).said == "back again "
    echo.terminate()
    assert await echo.exited() == 0


async def test_large_requests_and_replies_pass_beside_a_running_stream(start, interface):
    go_on = asyncio.Event()

    async def script(attempt):
        if attempt.prompt_text == "small":
            await counting(stop_at=5, then=lambda _: go_on.wait())(attempt)
        else:
            for text in ("<", attempt.prompt_text, ">"):
                attempt.text(text)

    fleet, big = await start(), "é" * (5 << 20)
    await fleet.add(Scripted(script))
    inference = await interface(fleet)
    small = Asked(inference, chat("small"))
    for asked in [Asked(inference, chat(big, stream)) for stream in (True, False) * 3]:
        assert (await asked).said == f"<{big}>"
    assert (await fleet.inference.Chat(chat(big).chat)).choices[0].text == f"<{big}>"
    go_on.set()
    assert (await small).said == counted()


async def test_cancelling_a_request_that_is_blocked_in_a_write_spares_the_link(start):
    fleet, engine = await start(), Scripted()
    async with Relay(fleet.port) as relay:
        await fleet.add(engine, control_plane=(relay.address,))
        relay.forwarding.clear()
        blocked = Asked(fleet.server.inference, chat("x" * (30 << 20)))
        other = Asked(fleet.server.inference)
        await asyncio.sleep(0)  # The writer takes its first turn.
        blocked.call.cancel()
        relay.forwarding.set()
        assert ((await other).said, len(engine.attempts), relay.connections) == ("hello", 1, 1)


async def test_a_stray_cancellation_in_an_engine_becomes_an_error(start):
    async def stray(attempt):
        child = asyncio.create_task(hang(attempt))
        child.cancel()
        await child

    fleet = await start(max_retries=1)
    await fleet.add(Scripted(stray))
    assert "CancelledError" in (await Asked(fleet.server.inference)).failure.message


async def test_a_second_control_plane_cannot_take_the_port(start):
    with pytest.raises(StartupError, match="already in use; choose another --grpc-port"):
        await Fleet(port=(await start()).port).__aenter__()


async def test_proxy_variables_are_ignored(start, processes):
    fleet = await start()
    async with Relay(fleet.port) as proxy:
        variables = dict.fromkeys(
            ("http_proxy", "https_proxy", "grpc_proxy"), f"http://{proxy.address}"
        )
        processes.start(
            sys.executable, ECHO, env=variables | {"TOKENPLANE_CONTROL_PLANE": fleet.address}
        )
        await until(lambda: fleet.plane.registry.engines or proxy.connections)
        assert proxy.connections == 0


async def test_traffic_on_both_ports_of_one_process_leaves_a_clean_log(processes):
    port, grpc_port = free_port(), free_port()
    serve = processes.tokenplane("serve", "--port", port, "--grpc-port", grpc_port)
    processes.start(
        sys.executable, ECHO, env={"TOKENPLANE_CONTROL_PLANE": f"127.0.0.1:{grpc_port}"}
    )
    await serve.says("listening")
    async with (
        aiohttp.ClientSession() as http,
        grpc.aio.insecure_channel(f"127.0.0.1:{grpc_port}") as channel,
    ):

        async def both():
            url = f"http://127.0.0.1:{port}/v1/completions"
            async with http.post(url, json={"prompt": "a b"}) as reply:
                assert (await reply.json())["choices"][0]["text"] == "a b "
            assert (await InferenceServiceStub(channel).Chat(chat("c").chat)).choices[
                0
            ].text == "c "

        await asyncio.gather(*(both() for _ in range(100)))
    assert "BlockingIOError" not in serve.output
    assert "Traceback" not in serve.output
