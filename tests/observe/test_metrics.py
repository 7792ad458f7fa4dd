import asyncio

import aiohttp
import pytest

from control_plane.observe.metrics import MAX_MODELS, Metrics
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from data_plane.runtime.settings import ProcessSettings
from data_plane.simulated.engine import SimulatedEngine
from data_plane.simulated.settings import SimulatedSettings
from tests.harness.fleet import Fleet
from tests.harness.waiting import until
from tests.ops.scripted import Scripted, ask
from tests.ops.served import chat, samples
from tests.routing.rig import Rig
from tokenplane.v1.admin_pb2 import DrainEngineRequest
from tokenplane.v1.request_pb2 import ChatRequest


@pytest.fixture
async def fleet():
    async with Fleet(retry_delay=0.001) as fleet:
        fleet.metrics = Metrics(fleet.plane, LogStream(), Budget(fleet.process))
        fleet.plane.observers.append(fleet.metrics)
        yield fleet


def scrape(fleet):
    """Each value by its short name and its labels' values, in the order of the labels' names."""
    return {
        (each.name.removeprefix("tokenplane_"), *each.labels.values()): each.value
        for each in samples(fleet.metrics.text())
    }


async def test_requests_are_counted_by_outcome_with_their_tokens_and_times(fleet):
    await fleet.add(Scripted(), name="one")
    assert scrape(fleet)["requests_total", "m", "ok"] == 0
    for script in ("answer", "answer", "refuse"):
        await ask(fleet, script)
    values = scrape(fleet)
    assert values["requests_total", "m", "ok"] == values["engine_attempts_total", "one", "ok"] == 2
    assert values["requests_total", "m", "invalid_request"] == 1
    tokens = [values[f"{kind}_tokens_total", "m"] for kind in ("prompt", "cached", "output")]
    assert tokens == [20, 8, 6]
    assert values["queue_time_seconds_count", "m"] == 3
    for name in ("time_to_first_token", "time_between_tokens", "request_duration"):
        assert values[f"{name}_seconds_bucket", "+Inf", "m"] == 2
    names = {each.name for each in samples(fleet.metrics.text())}
    assert all(name.startswith(("tokenplane_", "process_")) for name in names)
    assert {"process_open_fds", "tokenplane_process_open_fds"} <= names


async def test_the_times_of_an_answer_add_up_also_with_several_choices(fleet):
    await fleet.add(SimulatedEngine(SimulatedSettings(model="m", step_time=0.005)), name="one")
    request = ChatRequest(**chat(), sampling={"max_tokens": 5, "n": 3})
    assert [output async for output in fleet.inference.StreamChat(request)]
    values = scrape(fleet)
    first, gap, whole = (
        values[f"{name}_seconds_sum", "m"]
        for name in ("time_to_first_token", "time_between_tokens", "request_duration")
    )
    assert first + 4 * gap == pytest.approx(whole)
    buckets = {
        key[1]: count for key, count in values.items() if key[0].endswith("token_seconds_bucket")
    }
    assert all(count == (first <= float(bound)) for bound, count in buckets.items())


@pytest.mark.parametrize(("position", "counts"), [(0, (1, 0)), (2, (0, 1))])
async def test_a_retry_and_a_resumption_are_told_apart(fleet, position, counts):
    engine = Scripted()
    for name in ("one", "two"):
        await fleet.add(engine, name=name)
    await ask(fleet, f"fail once at {position}")
    values = scrape(fleet)
    assert (values["retries_total", "m"], values["resumptions_total", "m"]) == counts
    assert [count for key, count in values.items() if key[-1] == "engine_failed"] == [1]
    assert (values["requests_total", "m", "ok"], values["output_tokens_total", "m"]) == (1, 3)


async def test_moved_lost_and_stranded_kv_is_counted(fleet):
    class Stranding(Scripted):
        async def release(self, ticket, picked_up):
            return False

    await fleet.add(Stranding(), name="p", role="prefill")
    await fleet.add(Scripted(), name="d", role="decode")
    for script in ("answer", "answer", "lose the KV"):
        await ask(fleet, script)
    values = scrape(fleet)
    assert (values["kv_transfer_bytes_total",], values["kv_transfer_failures_total",]) == (2000, 1)
    await until(lambda: scrape(fleet)["kv_stranded_total",] == 3)


async def test_gauges_follow_the_load_and_go_with_their_engine(fleet):
    name = 'a "quoted" \\ name'
    engine = SimulatedEngine(SimulatedSettings(answer_tokens=100_000))
    host = await fleet.add(engine, name=name, capacity=1)
    calls = [fleet.inference.StreamChat(ChatRequest(**chat())) for _ in range(3)]
    await until(lambda: len(fleet.plane.jobs) == 3)
    await fleet.admin.DrainEngine(DrainEngineRequest(name=name))
    values = scrape(fleet)
    assert (values["requests_running",], values["requests_waiting",]) == (1, 2)
    assert values["engine_leases", name] == values["engine_capacity", name] == 1
    assert values["engine_state", name, "mixed", "drained"] == 1

    for call in calls:
        call.cancel()
    await fleet.idle()
    assert scrape(fleet)["requests_total", "simulated", "cancelled"] == 3
    host.task.cancel()
    await until(lambda: scrape(fleet)["engines",] == 0)
    assert "quoted" not in fleet.metrics.text()


@pytest.mark.parametrize("transport", ["direct", "grpc"])
async def test_refusals_are_counted_and_clients_make_no_labels(fleet, transport):
    await fleet.add(Scripted(), name="one")
    async with aiohttp.ClientSession(await fleet.facade(transport)) as http:
        bodies = [chat(model=f"invented-{number}") for number in range(3)]
        await asyncio.gather(*(http.post("/v1/chat/completions", json=each) for each in bodies))
        await http.post("/v1/chat/completions", data=b"{")
        await http.post("/api/v1/chat", data=b"{")
    fleet.plane.refused(999)
    await until(lambda: scrape(fleet).get(("requests_total", "(unknown)", "invalid_request")) == 2)
    assert scrape(fleet)["requests_total", "(unknown)", "unknown_model"] == 3
    assert scrape(fleet)["requests_total", "(unknown)", "unspecified"] == 1
    assert "invented" not in fleet.metrics.text()


async def test_model_labels_are_bounded(fleet):
    models = [f"adapter-{number}" for number in range(MAX_MODELS + 20)]
    await fleet.add(Scripted(models), name="one")
    assert len([key for key in scrape(fleet) if key[0] == "retries_total"]) == MAX_MODELS + 1
    await ask(fleet, model=models[-1])
    assert scrape(fleet)["requests_total", "(other)", "ok"] == 1


def test_each_reason_to_wait_is_measured():
    rig = Rig()
    rig.metrics = Metrics(rig.plane, LogStream(), Budget(ProcessSettings()))
    rig.plane.observers.append(rig.metrics)
    first = rig.send()
    rig.clock.advance(1)
    assert scrape(rig)["waiting", "model"] == 1
    rig.add("a", capacity=1)
    second = rig.send()
    rig.clock.advance(3)
    assert (scrape(rig)["waiting", "model"], scrape(rig)["waiting", "engine"]) == (0, 1)
    first.finish()
    second.finish()
    values = scrape(rig)
    for reason, count, seconds in ("model", 1, 1), ("engine", 1, 3), ("backoff", 0, 0):
        assert values["waits_total", reason] == count
        assert values["wait_seconds_total", reason] == seconds
