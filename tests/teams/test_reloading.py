"""Changing the files of real processes, under running streams."""

import asyncio
import contextlib
import json
import signal
import ssl

import aiohttp
import pytest
import trustme

from data_plane.access.generated import ADMIN_SECRET, find_generated
from data_plane.simulated.text import answer_text
from tests.app.rig import CHAT, Reply, SteeredEngine
from tests.harness.processes import free_port
from tests.harness.scripted import Scripted, counting
from tests.harness.waiting import until
from tests.teams.rig import Traffic, publish


@pytest.fixture
def config(tmp_path):
    return tmp_path / "tokenplane.toml"


async def fleet_of(router):
    return (await router.http("/api/v1/fleet")).json


async def test_a_key_and_a_certificate_are_rotated_in_every_process(processes, config, tmp_path):
    authority, port, address = trustme.CA(), free_port(), f"127.0.0.1:{(grpc := free_port())}"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.configure_trust(trust := ssl.create_default_context())

    def issue():
        leaf = authority.issue_cert("127.0.0.1")
        publish(tmp_path / "key.pem", leaf.private_key_pem.bytes().decode())
        publish(tmp_path / "cert.pem", pem := leaf.cert_chain_pems[0].bytes().decode())
        return ssl.PEM_cert_to_DER_cert(pem)

    def configure(*keys):
        files = "".join(f'tls_{x} = "{tmp_path / x}.pem"\n' for x in ("ca", "cert", "key"))
        publish(config, f'{files}api_key = {json.dumps(keys)}\nadmin_secret = "admin"\n')

    async def shown_at(port):
        _, writer = await asyncio.open_connection("127.0.0.1", port, ssl=trust)
        with contextlib.closing(writer):
            return writer.get_extra_info("ssl_object").getpeercert(binary_form=True)

    async def ask(key, tokens=8):
        body = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": tokens}
        async with (
            aiohttp.ClientSession(headers={"authorization": f"Bearer {key}"}) as http,
            http.post(
                f"https://127.0.0.1:{port}{CHAT}", json=body | {"stream": True}, ssl=trust
            ) as reply,
        ):
            return Reply(reply.status, reply.headers, await reply.text())

    async def answer():
        assert (await ask(key)).text == answer_text("hi", 8)

    async def gets(key, status):
        return (await ask(key)).status == status

    trust.set_alpn_protocols(["h2", "http/1.1"])
    issue()
    configure(key := "old")
    replica_flags = ("--config", config, "--control-plane", address)
    started = [
        processes.tokenplane(
            "serve", "--config", config, "--port", free_port(), "--grpc-port", grpc
        ),
        processes.tokenplane("facade", *replica_flags, "--port", port),
        processes.tokenplane("engine", *replica_flags, "--simulated", "--step-time", 0.005),
    ]
    for process, sign in zip(started, ("listening", "connected", "attached"), strict=True):
        await process.says(sign)
    async with Traffic(answer) as traffic:
        configure("old", "new")
        await until(lambda: gets("new", 200))
        key = "new"
        await traffic.more()
        configure("new")
        certificate = issue()
        await until(lambda: gets("old", 401))
        for each in (port, grpc):

            async def is_new(each=each):
                return await shown_at(each) == certificate

            await until(is_new)
        await started[2].says("tls_cert")
        await traffic.more()
    assert started[0].output.count("attached") == started[1].output.count("connected") == 1


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_canary_goes_from_a_tenth_to_all(router, config, workers):
    def configure(share):
        route = f'[[route]]\nname = "pub"\nsplit = {{ old = {100 - share}, new = {share} }}\n'
        publish(config, f'api_key = ["key-{share}", "kept"]\n{route}')

    async def side():
        reply = await router.chat(f"question {next(numbers)}", model="pub", secret="kept")
        assert reply.text == "old " * SteeredEngine.TOKENS
        return reply.headers["x-tokenplane-model"]

    async def new_key_works():
        return (await router.chat(model="pub", secret="key-100")).status == 200

    numbers = iter(range(10**6))
    configure(10)
    router.secret = "admin"
    await router.start("serve", "--config", config, "--workers", workers, "--admin-secret", "admin")
    for name in ("old", "new"):
        await router.add(name, SteeredEngine(name))
    async with Traffic(side, clients=16) as traffic:
        assert 5 <= (await traffic.more(200)).count("new") <= 40
        configure(100)
        await until(new_key_works)
        assert set(await traffic.more(50)) == {"new"}
    assert "the files changed api_key, route" in (await router.http("/api/v1/events")).body


async def test_an_upstream_is_swapped_and_drained_first(router, http_engine, config):
    old, new = await http_engine(), await http_engine()

    async def answer():
        reply = await router.chat()
        assert reply.text == "one two"
        return reply.engine

    async def states():
        return {each["engine"]: each["state"] for each in (await fleet_of(router))["upstreams"]}

    async def has(**expected):
        return await states() == expected

    publish(config, f'[[upstream]]\nurl = "{old.url}"\nname = "old"\n')
    await router.start("serve", "--config", config)
    await router.has_ready(1)
    async with Traffic(answer) as traffic:
        old.flowing.clear()
        held = await router.begin_chat()
        publish(config, f'[[upstream]]\nurl = "{new.url}"\nname = "new"\nkey = "own"\ncapacity = 9')
        await until(lambda: has(old="draining", new="up"))
        assert await answer() == "new"
        old.flowing.set()
        assert ((await held).engine, (await held).text) == ("old", "one two")
        await until(lambda: has(new="up"))
        assert set(await traffic.more()) == {"new"}
    assert new.requests[-1][1]["authorization"] == "Bearer own"
    assert (await router.engines())["new"]["profile"]["capacity"] == 9


async def test_a_bad_file_changes_nothing_and_shows(router, config):
    async def problem():
        return [each["state"] for each in (await fleet_of(router))["configProblems"]]

    async def setting(key):
        return (await router.http("/api/v1/config")).json["settings"][key]

    publish(config, "max_retries = 4")
    await router.start("serve", "--config", config)
    publish(config, 'max_retries = 5\n[[team]]\nname = "t"\nwieght = 2')
    (state,) = await until(problem)
    assert "wieght" in state["error"] and "wieght" in router.process.output
    assert await setting("max_retries") == "4"
    assert "tokenplane_config_errors 1.0" in (await router.http("/metrics")).body
    assert "keeps its earlier settings" in (await router.cli("status")).stdout

    publish(config, "max_retries = 5\nheartbeat_timeout = 99")
    router.process.send_signal(signal.SIGHUP)
    await router.process.says("only after a restart: heartbeat_timeout")
    assert await problem() == [{"error": "", "needsRestart": ["heartbeat_timeout"]}]
    assert await setting("max_retries") == "5" and await setting("heartbeat_timeout") != "99.0"
    assert "tokenplane_config_restarts_needed 1.0" in (await router.http("/metrics")).body


async def test_rpcs_add_and_remove_upstreams_and_a_dead_one_shows(router, http_engine):
    engine, dead = await http_engine(), f"http://127.0.0.1:{free_port()}"
    flags = "--allow-register", "127.0.0.1/32", "--admin-secret", "admin", "--upstream", dead
    await router.start("serve", *flags)
    asked = {"url": engine.url, "name": "added", "servedModelName": ["public"]}
    assert (await router.http("/api/v1/upstreams:add", asked)).status == 401
    router.secret = "admin"
    (added,) = (await router.http("/api/v1/upstreams:add", asked)).json["upstreams"]
    assert (added["engine"], added["state"]) == ("added", "up")
    assert (await router.chat(model="public")).text == "one two"
    outside = await router.http("/api/v1/upstreams:add", {"url": "http://127.0.0.2:9"})
    assert outside.status >= 400 and "--allow-register" in outside.body
    shown = await router.cli("status", "--admin-secret", "admin")
    assert f"Upstream {dead} is down: " in shown.stdout
    await router.http("/api/v1/upstreams:remove", {"url": "added", "wait": True})
    await router.has_ready(0)


async def test_an_external_provider_gets_only_what_falls_back(router, http_engine, config):
    outside = await http_engine()
    publish(
        config,
        f"""upstream_api_key = "for-the-fleet"
        [[upstream]]
        url = "{outside.url}"
        dialect = "outside"
        key = "paid"
        [[route]]
        name = "m"
        fallback = ["m"]""",
    )
    await router.start("serve", "--config", config)
    await router.add("own")
    await router.has_ready(2)
    assert (await router.http("/health_generate")).status == 200
    assert {(await router.chat(model="m")).engine for _ in range(5)} == {"own"}
    assert [model["id"] for model in (await router.http("/v1/models")).json["data"]] == ["m"]
    assert not outside.requests

    await router.http("/api/v1/engines/own:drain", {})
    reply = await router.chat(model="m")
    assert (reply.text, reply.headers["x-tokenplane-model"]) == ("one two", "outside:m")
    ((_, headers, body),) = outside.requests
    assert (headers["authorization"], body["model"]) == ("Bearer paid", "m")


async def test_key_check_and_usage_work_together(router, processes, config):
    team = '=SUM(A1) "ü"'
    made = processes.tokenplane("key", "laptop", "--team", team)
    assert await made.exited() == 0
    shown, lines = made.output.split("\n", 1)
    secret = shown.split()[-1]
    assert secret not in lines
    for teams, status, said in (
        ("", 1, "its team does not exist"),
        (f"[[team]]\nname = {json.dumps(team)}\n", 0, "is valid: 1 key, 1 team"),
    ):
        publish(config, teams + lines)
        check = processes.tokenplane("check", config)
        assert bool(await check.exited()) == status and said in check.output
    await router.start("serve", "--config", config)
    router.secret = find_generated(ADMIN_SECRET, "")
    await router.add("one", Scripted(counting(8)))
    assert (await router.chat(secret=secret)).text
    rows = (await router.cli("usage", "--csv")).stdout.splitlines()
    assert rows[0] == "team,model,requests,prompt_tokens,cached_tokens,output_tokens"
    assert rows[1].startswith('"\'=SUM(A1) ""ü""",m,1,') and rows[1].endswith(",8")
    line = 'tokenplane_team_tokens_total{kind="output",model="m",team="=SUM(A1) \\"ü\\""} 8.0'
    assert line in (await router.http("/metrics")).body
