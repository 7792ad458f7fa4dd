"""Real routers that are killed or frozen during a batch, and the `batch` commands."""

import json
import signal

from tests.app.rig import Router
from tests.batches.rig import Echo, User, jsonl, names, text_of
from tests.harness.waiting import until

QUICK, HELD = names("quick", 40), names("held", 60)


async def test_the_command_reattaches_after_ctrl_c_and_outlasts_a_killed_router(
    router, processes, tmp_path
):
    await router.start("serve")
    engine = await router.add("echo", Echo())
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(jsonl(QUICK + HELD))
    url = f"http://127.0.0.1:{router.port}"
    command = ("batch", "run", source, "-o", output, "--url", url)

    first = processes.tokenplane(*command)
    await first.says("Created batch_")
    async with (user := User(url)).sdk:
        (batch,) = (await user.sdk.batches.list()).data
        await user.has_completed(batch, len(QUICK))
    assert f"{batch.id}  anonymous" in (await router.cli("status")).stdout
    first.send_signal(signal.SIGINT)
    assert await first.exited() == 130 and f"batch cancel {batch.id}" in first.output

    second = processes.tokenplane(*command)
    await second.says(f"Reattached to {batch.id}")
    router.process.signal_all(signal.SIGKILL)
    await router.process.exited()
    engine.prompts.clear()
    engine.released.set()
    await router.start("serve")
    assert await second.exited() == 0, second.output
    results = [json.loads(text) for text in output.read_bytes().splitlines()]
    assert sorted(map(text_of, results)) == sorted(QUICK + HELD)
    assert not {*engine.prompts} & {*QUICK}
    assert (await router.http("/v1/files")).json["data"] == []

    source.write_bytes(jsonl("a") + b"oops\n")
    third = processes.tokenplane(*command)
    assert await third.exited() == 1 and "line 2 is not" in third.output
    assert len(output.read_bytes().splitlines()) == 100


async def test_another_replica_takes_over_and_the_frozen_one_adds_nothing(
    router, processes, valkey
):
    other, slow, fast = Router(processes), Echo(), Echo()
    for each, engine in (router, slow), (other, fast):
        if each is other:
            async with (user := User(f"http://127.0.0.1:{router.port}")).sdk:
                await user.has_completed(batch := await user.submit(QUICK + HELD), len(QUICK))
        await each.start("serve", "--store", valkey.url)
        await each.add("echo", engine)
    try:
        router.process.signal_all(signal.SIGSTOP)
        await until(lambda: fast.running)
        slow.released.set()
        router.process.signal_all(signal.SIGCONT)
        await router.process.says("was taken over by another replica")
        fast.released.set()
        async with (user := User(f"http://127.0.0.1:{other.port}")).sdk:
            _, outputs, _ = await user.ended(batch)
        assert sorted(outputs) == sorted(QUICK + HELD) and not {*fast.prompts} & {*QUICK}
    finally:
        await other.close()
