"""FastDeploy's POST /register."""

import asyncio
import functools

import pytest
from aiohttp import web

from data_plane.contract.failure import Failure
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.managed.registrar import Registrar
from data_plane.sidecar.settings import SidecarSettings
from tests.harness.waiting import until
from tests.sidecar.mocks.fastdeploy import FastDeployMock
from tests.sidecar.mocks.rooms import Rooms
from tests.sidecar.rig import WITH_USAGE
from tokenplane.v1.admin_pb2 import UpdateWeightsRequest


@pytest.fixture
async def registrar(rig):
    """Makes a registrar for the rig's control plane."""
    made = []

    def make(network="127.0.0.1/32", splitwise=False):
        settings = SidecarSettings(probe_interval=0.02), LinkSettings()
        process = ProcessSettings(timeout_graceful_shutdown=0)
        made.append(
            Registrar([network], splitwise, rig.fleet.server.open_stream, *settings, process)
        )
        return made[-1]

    yield make
    for each in made:
        await each.close()


def attached(rig):
    return list(rig.fleet.plane.registry.engines.values())


async def split_pair(rig, registrar, generation, **decode_changes):
    register, rooms = registrar(splitwise=True).register, Rooms()
    prefill = await rig.serve(FastDeployMock("prefill", rooms, generation))
    decode = await rig.serve(FastDeployMock("decode", rooms, generation))
    await register(prefill.registration())
    await register(decode.registration(**decode_changes))
    await until(lambda: len(attached(rig)) == 2)
    return prefill, decode


@pytest.mark.parametrize("generation", "ABC")
async def test_an_engine_joins_once_however_often_it_registers(rig, registrar, generation):
    engine, register = await rig.serve(FastDeployMock(generation=generation)), registrar().register
    await asyncio.gather(*(register(engine.registration()) for _ in range(3)))
    [first] = await until(lambda: attached(rig))
    await register(engine.registration())
    assert (await rig.ask()).status == 200
    assert attached(rig) == [first]


async def test_an_engine_that_goes_away_is_dropped_until_it_registers_again(rig, registrar):
    engine, register = await rig.serve(FastDeployMock()), registrar().register
    await register(engine.registration())
    await until(lambda: attached(rig))
    await engine.stop()
    await until(lambda: not attached(rig))
    with pytest.raises(Failure, match="not healthy"):
        await register(engine.registration())
    await engine.start()
    await register(engine.registration(role="MIXED", port=str(engine.port)))
    assert (await rig.ask()).status == 200


async def test_an_engine_whose_weights_are_unloaded_stays(rig, registrar):
    engine = await rig.serve(FastDeployMock())
    await registrar().register(engine.registration())
    [seen] = await until(lambda: attached(rig))
    engine.weights_out = True
    await until(lambda: seen.condition.trouble)
    engine.worker_is_quiet, probes = True, engine.paths.count("/health")
    await until(lambda: engine.paths.count("/health") > probes + 2)
    assert attached(rig) == [seen]
    await rig.fleet.admin.UpdateWeights(UpdateWeightsRequest())
    assert (await rig.ask()).status == 200


async def test_a_registration_updates_the_engines_version_and_whether_it_is_paused(rig, registrar):
    engine, register = await rig.serve(FastDeployMock(generation="C")), registrar().register
    await register(engine.registration(is_paused=True))
    [seen] = await until(lambda: attached(rig))
    assert (seen.weights_version, seen.state) == ("v1", "unhealthy")
    await register(engine.registration(version="v2"))
    assert (await rig.ask()).headers["x-tokenplane-weights-version"] == "v2"
    await register(engine.registration(version="v2", is_paused=True))
    await until(lambda: "paused" in seen.condition.trouble)
    assert attached(rig) == [seen]


async def test_prefill_engines_can_list_the_decode_engines_of_their_version(rig, registrar):
    _, decode = await split_pair(rig, registrar, "C")

    async def listed(networks, query=""):
        url = await rig.fleet.facade(allow_register=networks)
        async with rig.http.get(f"{url}/decode_instances{query}") as reply:
            return await reply.json() if reply.status == 200 else reply.status

    [instance] = await listed(("127.0.0.1/32",))
    assert (instance["port"], instance["rdma_ports"]) == (str(decode.port), ["203"])
    assert await listed(("127.0.0.1/32",), "?version=v1") == [instance]
    assert await listed(("127.0.0.1/32",), "?version=v2") == []
    assert await listed(("127.0.0.2/32",)) == 403


@pytest.mark.parametrize("host", ["127.0.0.1", "http://127.0.0.1", "localhost", "127.1"])
async def test_a_target_outside_the_networks_is_never_contacted(rig, registrar, host):
    engine = await rig.serve(FastDeployMock())
    with pytest.raises(Failure, match="--allow-register"):
        await registrar("127.0.0.2/32").register(engine.registration(host_ip=host))
    assert not engine.paths


async def test_a_name_is_contacted_at_its_allowed_address(rig, registrar):
    engine = await rig.serve(FastDeployMock())
    await registrar().register(engine.registration(host_ip="localhost"))
    assert (await rig.ask()).status == 200


async def test_the_health_check_follows_no_redirect(rig, registrar):
    engine, elsewhere = await rig.serve(FastDeployMock()), await rig.serve(FastDeployMock())
    moved = web.Response(status=302, headers={"location": f"{elsewhere.url}/health"})
    engine.routes["/health"] = lambda request: asyncio.sleep(0, moved)
    with pytest.raises(Failure, match="not healthy"):
        await registrar().register(engine.registration())
    assert not elsewhere.paths


@pytest.mark.parametrize(
    ("splitwise", "changes", "says"),
    [
        (True, {}, "--splitwise"),
        (False, {"role": "prefill"}, "--splitwise"),
        (False, {"role": 0}, "role"),
        (False, {"role": "router"}, "role"),
        (False, {"port": "80/admin"}, "port"),
        (False, {"port": 70000}, "port"),
        (False, {"host_ip": "127.0.0.1/admin?"}, "host_ip"),
        (False, {"host_ip": "unix:///engine"}, "host_ip"),
        (False, {"transfer_protocol": ["tcp"]}, "transfer_protocol"),
    ],
)
async def test_a_bad_registration_is_refused_with_its_cause(
    rig, registrar, splitwise, changes, says
):
    engine = await rig.serve(FastDeployMock())
    with pytest.raises(Failure, match=says):
        await registrar(splitwise=splitwise).register(engine.registration(**changes))
    assert not engine.paths


@pytest.mark.parametrize("generation", "AB")
async def test_a_registered_pair_answers_like_one_engine(rig, registrar, generation):
    prefill, decode = await split_pair(rig, registrar, generation)
    alone = await rig.serve(FastDeployMock())
    for body in [
        {},
        WITH_USAGE | {"n": 2, "seed": 3, "temperature": 1},
        *[{"request_id": "mine"}] * 2,
    ]:
        split, whole = await rig.ask(**body), await rig.ask(engine=alone, **body)
        assert (split.choices, split.counts) == (whole.choices, whole.counts)
    assert len(prefill.rooms.met) == len(decode.generations) == 5


@pytest.mark.parametrize(
    ("changes", "cache"),
    [
        ({}, {"ipc": {"ip": "127.0.0.1", "port": "202", "device_ids": ["0"]}}),
        (
            {"host_ip": "localhost"},
            {"rdma": {"ip": "localhost", "port": "201", "rdma_port": ["203"]}},
        ),
    ],
)
async def test_the_nested_shape_uses_ipc_only_on_one_host(rig, registrar, changes, cache):
    prefill, _ = await split_pair(rig, registrar, "A", **changes)
    await rig.ask()
    info = prefill.seen[-1].body["disaggregate_info"]
    assert (info["cache_info"], info["role"], [info["transfer_protocol"]]) == (
        cache,
        "decode",
        [*cache],
    )
    assert (info["prefill"]["role"], info["prefill"]["connector_port"]) == ("PREFILL", "101")
    assert len(info["decode"]) == 8


async def test_the_flat_shape_falls_back_to_rdma(rig, registrar):
    prefill, _ = await split_pair(rig, registrar, "C", transfer_protocol=["rdma"])
    await rig.ask()
    assert prefill.seen[-1].body["disaggregate_info"] == {
        "prefill_ip": "127.0.0.1",
        "decode_ip": "127.0.0.1",
        "prefill_connector_port": "101",
        "decode_connector_port": "201",
        "decode_device_ids": ["0"],
        "decode_rdma_ports": ["203"],
        "transfer_protocol": "rdma",
        "decode_tp_size": 1,
    }


async def test_engines_whose_parallelism_does_not_fit_have_no_method_in_common(rig, registrar):
    await split_pair(rig, registrar, "B", tp_size=2)
    first, second = ({each.method for each in seen.profile.transfers} for seen in attached(rig))
    assert not first & second


async def test_a_fastdeploy_pair_regenerates(rig, registrar):
    """Neither half can answer the lone requests with which an answer is continued."""
    register, rooms, breaks = registrar(splitwise=True).register, Rooms(), [None, 5]
    roles = ("prefill", "decode", "decode")
    engines = [await rig.serve(FastDeployMock(role, rooms, "B")) for role in roles]

    async def generate(engine, request):
        engine.dies_after = breaks.pop()
        return await engine.generate(request)

    for engine in engines[1:]:
        engine.on_generate(functools.partial(generate, engine))
    for engine in engines:
        await register(engine.registration())
    await until(lambda: len(attached(rig)) == 3)
    assert not any(engine.abilities.resumes for engine in attached(rig))
    reply = await rig.ask(stream=True)
    bodies = [seen.body for engine in engines for seen in engine.generations]
    assert len(bodies) == 4 and len({body["seed"] for body in bodies}) == 1
    assert reply.error is None and reply.text.endswith("The end")
