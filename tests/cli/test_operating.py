"""status, top, drain, pause, resume and explain, against a real `serve`."""

import asyncio
import json
import os
import re
import signal
import ssl

import aiohttp
import trustme
from rich.console import Console

from tests.app.rig import SteeredEngine
from tests.harness.processes import free_port
from tests.harness.waiting import until
from tokenplane.cli.top import Screen
from tokenplane.v1.admin_pb2 import EngineStatus, GetFleetResponse
from tokenplane.v1.profile_pb2 import Model, Profile


def drawn(screen, fleet, height=24):
    console = Console(width=80, height=height)
    with console.capture() as captured:
        console.print(screen.show(fleet, 80, height))
    return captured.get()


async def test_status_explain_and_top_show_the_fleet(router):
    await router.start("serve")
    await router.add("[bold]odd[/]:smile:", capacity=4)
    await router.add("lonely", SteeredEngine("split"), role="prefill")
    top = router.processes.tokenplane("top", "--control-plane", router.address, "--interval", 0.1)
    body = json.dumps({"model": "m", "prompt": "word " * 400})
    status, as_json, explained, from_file = await asyncio.gather(
        router.cli("status"),
        router.cli("status", "--json"),
        router.cli("explain", "--model", "m", "Hello"),
        router.cli("explain", "--body", "-", "--json", input=body),
    )
    assert re.search(r"^\[bold]odd\[/]:smile: +ready +mixed +steered +m +0/4", status.stdout, re.M)
    assert "lonely can continue nothing: the engine does not declare it" in status.stdout
    assert "lonely has no partner: no decode engine" in status.stdout
    assert json.loads(as_json.stdout)["engines"][1]["withoutPartner"] is True
    assert "would go to [bold]odd[/]:smile:" in explained.stdout
    assert re.search(r"^lonely +prefill +0 +- +\S", explained.stdout, re.M)
    assert json.loads(from_file.stdout)["promptTokens"] > 300

    await router.chat(model="m")
    await top.says("1 finished")
    router.process.kill()
    await top.says("is unreachable; retrying")
    top.send_signal(signal.SIGINT)
    assert await top.exited() == 128 + signal.SIGINT
    assert "Traceback" not in top.output


def test_top_shows_rates_fits_the_screen_and_keeps_names_as_text():
    names = ["\x1b[2Jwiped\nline", *(f"engine-{number}" for number in range(100))]
    engines = [EngineStatus(profile=Profile(name=n, models=[Model(name="m")])) for n in names]
    fleet, screen = GetFleetResponse(engines=engines), Screen("here")
    drawn(screen, GetFleetResponse())
    fleet.totals.uptime.FromSeconds(2)
    fleet.totals.first_token_time.FromSeconds(1)
    fleet.totals.output_tokens, fleet.totals.requests, fleet.totals.first_tokens = 300, 10, 4
    text = drawn(screen, fleet)
    assert re.findall(r"(\d+\.\d)  █", text) == ["150.0", "5.0", "250.0"]
    assert len(text.splitlines()) <= 24
    assert "more: tokenplane status" in text
    assert r"\x1b[2Jwiped\nline" in text


async def test_a_drain_survives_a_restart_of_attach(router, http_engine):
    engine = await http_engine()

    def attach():
        return router.processes.tokenplane("attach", engine.url, "--control-plane", router.address)

    async def states_are(*states):
        async def reached():
            return tuple((await router.states()).values()) == states

        await until(reached)

    sidecar = attach()
    await router.start("serve", "--max-waiting-time", 0.1)
    await states_are("ready")
    [name] = await router.states()

    engine.flowing.clear()
    stream = await router.begin_chat()
    drain = asyncio.create_task(router.cli("drain", name, "--wait", "--reason", "new driver"))
    await states_are("drained")
    assert "new driver" in (await router.cli("status")).stdout
    assert not drain.done()
    engine.flowing.set()
    assert (await stream).text == "one two"
    assert (await drain).stdout == f"{name} is drained, with 0 requests running\n"

    sidecar.kill()
    await states_are()
    attach()
    await states_are("drained")
    assert (await router.chat()).status == 503
    assert f"did you mean {name}?" in (await router.cli("resume", name + "x")).stderr
    assert (await router.cli("resume", name)).stdout == f"{name} is ready\n"
    assert (await router.chat()).text == "one two"


async def test_a_trainer_pauses_pushes_weights_and_resumes(router):
    await router.start("serve")
    engine = await router.add("engine")
    assert "Paused 1 engine" in (await router.cli("pause")).stdout
    waiting = asyncio.create_task(router.chat())

    async def queued():
        return (await router.http("/api/v1/engines")).json["totals"].get("waiting")

    await until(queued)
    engine.weights = "pushed"
    assert (await router.cli("resume", "--weights-version", "step-7")).returncode == 0
    reply = await waiting
    assert reply.text == "pushed " * SteeredEngine.TOKENS
    assert reply.headers["x-tokenplane-weights-version"] == "step-7"


async def test_a_command_finds_a_live_replica_and_names_a_missing_secret(router):
    await router.start("serve", "--admin-secret", "right")
    live, router.address = router.address, f"127.0.0.1:{free_port()}"
    knowing = os.environ | {"TOKENPLANE_ADMIN_SECRET": "right"}
    nobody, refused, found = await asyncio.gather(
        router.cli("status"),
        router.cli("status", "--control-plane", live),
        router.cli("status", "--control-plane", live, env=knowing),
    )
    assert f"no control plane answers at {router.address}" in nobody.stderr
    assert "TOKENPLANE_ADMIN_SECRET" in refused.stderr
    assert (nobody.returncode, refused.returncode, found.returncode) == (1, 2, 0)
    assert found.stdout.startswith("0 engines")


async def test_an_engine_a_worker_and_a_command_work_under_mutual_tls(router, tmp_path):
    authority, ca, both = trustme.CA(), tmp_path / "ca.pem", tmp_path / "both.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(both)
    tls = ("--tls-cert", both, "--tls-key", both, "--tls-ca", ca)
    router.processes.tokenplane("engine", "--simulated", "--control-plane", router.address, *tls)
    await router.start("serve", "--workers", 1, "--tls-client-ca", ca, *tls)
    assert f"https://127.0.0.1:{router.port}" in router.process.output

    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(both)
    async with aiohttp.ClientSession() as client:
        url, body = f"https://127.0.0.1:{router.port}/v1/completions", {"prompt": "Hello"}
        assert (await client.post(url, json=body, ssl=context)).status == 200
    known, stranger = await asyncio.gather(
        router.cli("status", *tls), router.cli("status", "--tls-ca", ca)
    )
    assert known.stdout.startswith("1 engine, 1 ready")
    assert "no control plane answers" in stranger.stderr
