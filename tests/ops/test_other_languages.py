"""The Node examples against the product, and Go stubs from buf.gen.yaml."""

import asyncio
import json
import os
import subprocess
import sysconfig

import pytest

from tests.harness.processes import ROOT, program
from tests.harness.waiting import PATIENCE
from tests.ops.served import CLIENT_KEY, Served, chat

EXAMPLES = ROOT / "examples" / "node"
# googleapis-common-protos installs its .proto files beside its modules.
PROTOS = {"PROTO_PATH": os.pathsep.join((str(ROOT / "proto"), sysconfig.get_path("purelib")))}


def node(served, script, *arguments, env=None):
    command = (program("node"), EXAMPLES / script, "--control-plane", served.address, *arguments)
    return served.processes.start(*command, env=PROTOS | served.env | (env or {}))


@pytest.fixture(scope="module")
def served(shared_processes):
    if not (EXAMPLES / "node_modules").exists():
        install = [program("npm"), "install", "--ignore-scripts", "--no-audit", "--no-fund"]
        subprocess.run(install, cwd=EXAMPLES, check=True, timeout=3 * PATIENCE)
    served = Served(shared_processes)
    node(served, "engine.js", "--name", "js")
    asyncio.run(served.has("js"))
    return served


async def ask(served, content, **fields):
    body = chat(content, **fields)
    return json.loads(await served.text("/v1/chat/completions", body, secret=CLIENT_KEY))


async def test_the_client_streams_the_engines_answer(served):
    client = node(served, "client.js", "one twö three")
    assert await client.exited() == 0
    assert client.output == "three twö one\n(3 tokens from js)\n"


async def test_both_name_a_wrong_secret_and_exit(served):
    client = node(served, "client.js", "hello", env={"TOKENPLANE_API_KEY": "wrong"})
    engine = node(served, "engine.js", env={"TOKENPLANE_ENGINE_SECRET": "wrong"})
    for process, complaint in ((client, "wrong API key"), (engine, "wrong engine secret")):
        assert await process.exited() == 1
        assert complaint in process.output


async def test_the_engine_serves_openai_requests_also_in_fragments(served):
    small, large = await asyncio.gather(
        ask(served, "a b c"), ask(served, "word " * 200_000 + "last", max_tokens=2)
    )
    assert small["choices"][0]["message"]["content"] == "c b a"
    assert small["choices"][0]["finish_reason"] == "stop"
    assert large["choices"][0]["message"]["content"] == "last word"
    assert large["choices"][0]["finish_reason"] == "length"
    assert large["usage"]["prompt_tokens"] == 200_001
    async with served.open("/v1/chat/completions", chat(n=2), CLIENT_KEY) as refusal:
        assert refusal.status == 400


async def test_the_engine_drops_a_cancelled_attempt_and_obeys_commands(served):
    body = chat("word " * 50_000, stream=True)
    async with served.open("/v1/chat/completions", body, CLIENT_KEY) as reply:
        await reply.content.readline()
    # This would wait for minutes if the engine still worked on the request.
    drained = await asyncio.wait_for(served.rest("engines/js:drain", {"wait": True}), PATIENCE)
    assert drained["engine"]["state"] == "drained"
    assert (await served.rest("engines/js:resume", {}))["engine"]["state"] == "ready"
    (outcome,) = (await served.rest("weights:clear", {"name": "js"}))["outcomes"]
    assert outcome["error"]["code"] == 12


async def test_an_answer_moves_between_node_engines(served):
    doomed = node(served, "engine.js", "--name", "doomed")
    await served.has("doomed")
    await served.rest("engines/js:drain", {})
    words = [f"w{number}" for number in range(400)]
    client = node(served, "client.js", *words)
    await client.says("w398")
    await served.rest("engines/js:resume", {})
    doomed.kill()
    assert await client.exited() == 0
    assert client.output == " ".join(reversed(words)) + "\n(400 tokens from doomed)\n"
    assert 'resumptions_total{model="reverser"} 1.0' in await served.text("/metrics")


async def test_the_engine_comes_back_to_a_restarted_control_plane(served):
    served.process.kill()
    await served.process.exited()
    served.start()
    await served.has("js")
    assert (await ask(served, "a b"))["choices"][0]["message"]["content"] == "b a"


def test_buf_generates_go_stubs(tmp_path):
    plugins = [os.path.dirname(program(f"protoc-gen-{name}")) for name in ("go", "go-grpc")]
    environment = os.environ | {"PATH": os.pathsep.join(plugins)}
    generate = [program("buf"), "generate", "--output", tmp_path]
    subprocess.run(generate, cwd=ROOT, env=environment, check=True, timeout=PATIENCE)
    stubs = tmp_path / "dist" / "go" / "tokenplane" / "v1"
    assert "func NewAdminServiceClient(" in (stubs / "admin_grpc.pb.go").read_text()
    assert (
        '"google.golang.org/genproto/googleapis/rpc/status"' in (stubs / "step.pb.go").read_text()
    )
