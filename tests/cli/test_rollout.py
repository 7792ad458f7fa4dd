"""`tokenplane rollout` against a real `serve`."""

import asyncio
import json

from tests.app.rig import SteeredEngine
from tests.harness.waiting import until
from tokenplane.cli.rollout import update_order
from tokenplane.v1.admin_pb2 import EngineStatus
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Profile

NEW = ("--source", "new", "--weights-version", "2")


async def fleet(router, names):
    # With no waiting time, a moment without an engine would fail requests.
    await router.start("serve", "--max-waiting-time", 0, "--no-request-log")
    return [await router.add(name, weights_version="1") for name in names]


async def test_a_rollout_under_load_fails_no_request_and_mixes_no_versions(router):
    engines = await fleet(router, "ab")
    other = await router.add("other", SteeredEngine("another-model"))
    rollout = asyncio.create_task(router.cli("rollout", "--model", "m", *NEW, "--json"))

    async def client():
        replies = []
        while not rollout.done():
            replies.append(await router.chat(model="m"))
        return [*replies, await router.chat(model="m")]

    answers = {
        (reply.headers["x-tokenplane-weights-version"], reply.text)
        for replies in await asyncio.gather(*(client() for _ in range(4)))
        for reply in replies
    }
    assert answers == {("1", "old " * SteeredEngine.TOKENS), ("2", "new " * SteeredEngine.TOKENS)}
    assert json.loads(rollout.result().stdout)["engines"] == {"a": "updated", "b": "updated"}
    assert [engine.loads for engine in (*engines, other)] == [1, 1, 0]
    assert set((await router.states()).values()) == {"ready"}
    assert "name one with --model: another-model, m" in (await router.cli("rollout")).stderr


async def test_a_rollout_stops_at_the_first_failure(router):
    first, second = await fleet(router, "ab")
    refused = await router.cli("rollout", "--source", "missing")
    assert refused.returncode == 1
    assert "a failed to reload: there is no such folder. It is back in service" in refused.stderr
    assert await router.states() == {"a": "ready", "b": "ready"}

    broken = await router.cli("rollout", "--source", "broken", "--weights-version", "2", "--json")
    assert broken.returncode == 1
    assert json.loads(broken.stdout)["engines"] == {"a": "failed", "b": "not reached"}
    assert "a failed to check" in broken.stderr
    assert await router.states() == {"a": "drained", "b": "ready"}
    assert second.loads == 0

    assert (await router.cli("rollout", *NEW)).returncode == 0
    assert (first.weights, second.weights) == ("new", "new")
    assert await router.states() == {"a": "ready", "b": "ready"}


async def test_a_killed_rollout_can_be_run_again_and_keeps_an_operators_drain(router):
    a, b, c = await fleet(router, "abc")
    await router.http("/api/v1/engines/c:drain", {})
    b.loadable.clear()
    killed = router.processes.tokenplane("rollout", "--control-plane", router.address, *NEW)
    await until(lambda: b.loads)
    killed.kill()
    b.loadable.set()

    again = await router.cli("rollout", *NEW, "--json")
    assert json.loads(again.stdout)["engines"] == {"a": "skipped", "b": "updated", "c": "skipped"}
    assert [(engine.weights, engine.loads) for engine in (a, c)] == [("new", 1)] * 2
    assert b.weights == "new"
    assert await router.states() == {"a": "ready", "b": "ready", "c": "drained"}


def test_prefill_and_decode_engines_take_turns_so_that_a_pair_remains():
    engines = [
        EngineStatus(profile=Profile(name=name, role=ROLE_PREFILL if "p" in name else ROLE_DECODE))
        for name in ("d1", "d2", "d3", "p1", "p2")
    ]
    assert [engine.profile.name for engine in update_order(engines)] == [
        "d1",
        "p1",
        "d2",
        "p2",
        "d3",
    ]
