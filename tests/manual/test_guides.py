"""Follows the README and each guide from start to finish."""

import re
import shutil
import signal
import sys
from pathlib import Path

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.simulated.text import answer_text
from tests.harness.model import model_folder
from tests.harness.processes import ROOT, program
from tests.manual.guide import Guide
from tokenplane.config.commands import COMMANDS
from tokenplane.config.configuration import Configuration

STARTED = "startup complete"
# The end of every answer of the mock vLLM.
ANSWER = "The end"


async def start_vllm(guide, *models):
    """Start the engines that a guide takes from an earlier one, on the ports from 8001."""
    commands = [f"vllm serve {model} --port {port}" for port, model in enumerate(models, 8001)]
    for engine in [guide.spawn(guide.with_ports(command)) for command in commands]:
        await engine.says(STARTED)


async def start_router(guide, flags=""):
    await guide.spawn(guide.with_ports(f"tokenplane serve {flags}")).says("Tokenplane is ")


def assert_may_listen_on_the_network(guide, *flags, grpc):
    """The guides run on loopback here, which needs no secrets, so check those separately."""
    settings = Configuration.load(COMMANDS["serve"], flags, guide.env).get(AccessSettings)
    needed = ("api_key", "admin_secret", *["engine_secret"] * grpc)
    Access(settings).require("0.0.0.0", *needed)


async def test_the_readme(processes):
    guide = Guide("README.md", processes)
    for other_test in ("make run", "pip install", "make demo"):
        guide.skip(other_test)
    await start_vllm(guide, "qwen3", "qwen3")
    await guide.start("tokenplane serve")
    await guide.has_engines(2)
    assert ANSWER in await guide.run("connect claude-code")
    guide.assert_complete()


async def test_the_demo_survives_its_kill(processes):
    model_folder()
    demo = processes.start(sys.executable, ROOT / "examples/kill_demo.py")
    assert await demo.exited(timeout=200) == 0
    assert re.search(r"kill -9.* 80 output tokens.*engine_lost.*; ok", demo.output, re.DOTALL)


async def test_two_vllm_servers(processes):
    guide = Guide("docs/guides/vllm.md", processes)
    guide.skip("pip install")
    guide.skip("tokenplane up")  # The next test runs it.
    await guide.start("--port 8001", says=STARTED)
    second = await guide.start("--port 8002", says=STARTED)
    router = await guide.start("serve --upstream")
    await guide.has_engines(2)
    assert "2 engines, 2 ready" in await guide.run("tokenplane status")
    assert "data: [DONE]" in await guide.run("curl")
    assert "hello: ok" in await guide.run("tokenplane request")

    second.signal_all(signal.SIGKILL)
    await guide.has_engines(1)
    assert "data: [DONE]" in await guide.run("curl")
    await guide.until(guide.block("tokenplane status"), "is down")

    router.signal_all(signal.SIGINT)
    await router.exited()
    await guide.run("openssl rand")
    assert_may_listen_on_the_network(guide, grpc=True)
    await guide.start("serve --host")
    await guide.start("tokenplane attach", says="attached")
    await guide.has_engines(1, secret="$TOKENPLANE_ADMIN_SECRET")
    assert "invalid_api_key" in await guide.run("curl")
    guide.assert_complete()


async def test_the_first_guide_without_a_gpu(processes):
    guide = Guide("docs/guides/vllm.md", processes)
    guide.env |= {"TOKENPLANE_SIMULATED": "true", "TOKENPLANE_STEP_TIME": "0.001"}
    await guide.start("tokenplane up")
    await guide.has_engines(2)
    assert "data: [DONE]" in await guide.run("curl")


async def test_coding_agents(processes):
    guide = Guide("docs/guides/coding-agents.md", processes)
    await start_vllm(guide, "qwen3", "qwen3")
    guide.write("tokenplane.toml", "[[team]]")
    key = re.search(r"tp-\S+", await guide.run("tokenplane key"))[0]
    await guide.run("openssl rand")
    config = str(guide.folder / "tokenplane.toml")
    assert_may_listen_on_the_network(guide, "--config", config, grpc=False)
    await guide.start("tokenplane serve")
    await guide.has_engines(2, secret="$TOKENPLANE_ADMIN_SECRET")

    await guide.shell(guide.block("TOKENPLANE_CLIENT_KEY").replace("tp-...", key))
    assert "model_context_window = 32768" in await guide.run("connect codex")
    assert '"model": "tokenplane/qwen3"' in await guide.run("connect opencode")
    assert ANSWER in await guide.run("connect claude-code")
    assert re.search(r"developers +qwen3 +1 ", await guide.run("tokenplane usage"))
    guide.assert_complete()


async def test_replicas(processes):
    program("valkey-server")
    guide = Guide("docs/guides/replicas.md", processes)
    del guide.env["TOKENPLANE_CONTROL_PLANE"]  # It would override the guide's file.
    guide.skip("pip install")
    await guide.start("valkey-server", says="Ready to accept connections")
    guide.write("tokenplane.toml", "store =")
    first = await guide.start("--port 8011")
    await guide.start("--port 8012")
    await start_vllm(guide, "qwen3")
    await guide.start("tokenplane attach", says="attached")
    await guide.start("tokenplane facade")
    for port in (8011, 8012):
        await guide.has_engines(1, port, secret="change-me-1")
    fleet = guide.with_ports("curl -s http://127.0.0.1:8012/api/v1/fleet -H x-api-key:change-me-1")
    await guide.until(fleet, f"127.0.0.1:{guide.ports[50051]}")

    first.signal_all(signal.SIGKILL)
    await first.exited()
    assert '"finish_reason"' in await guide.run("curl")
    status = await guide.run("tokenplane status")
    assert "did not answer" in status and "cannot use the store" not in status
    guide.assert_complete()


async def test_monitoring(processes):
    guide = Guide("docs/guides/monitoring.md", processes)
    await start_vllm(guide, "qwen3")
    await start_router(guide, "--upstream http://127.0.0.1:8001")
    await guide.has_engines(1)
    assert "HIT RATE" in await guide.run("tokenplane status")
    assert "started" in await guide.run("tokenplane events")
    assert "slow-one: ok" in await guide.run("tokenplane request")
    assert "chosen" in await guide.run("tokenplane explain")
    guide.assert_complete()


async def test_routes(processes):
    guide = Guide("docs/guides/routes.md", processes)
    await start_vllm(guide, "qwen3-small")
    guide.write("tokenplane.toml", "[[route]]")
    await start_router(guide, "--config tokenplane.toml --upstream http://127.0.0.1:8001")
    await guide.has_engines(1)
    assert "x-tokenplane-model: qwen3-small" in await guide.run("curl")
    guide.write("provider.toml", "[[upstream]]")
    await guide.shell("PROVIDER_API_KEY=key tokenplane check provider.toml")
    guide.assert_complete()


async def test_rolling_out_weights(processes):
    guide = Guide("docs/guides/weights.md", processes)
    await guide.start("vllm serve", says=STARTED)
    await start_router(guide)
    await guide.start("tokenplane attach", says="attached")
    await guide.has_engines(1)
    ask = guide.with_ports("""curl -si http://127.0.0.1:8000/v1/completions -d '{"prompt": "?"}'""")
    await guide.run("tokenplane rollout")
    assert "weights-version: step-900" in await guide.shell(ask)
    await guide.run("tokenplane drain")
    await guide.run("tokenplane pause")
    assert "weights-version: step-901" in await guide.shell(ask)
    assert "gpu-0" in await guide.run("tokenplane adapter")
    guide.assert_complete()


async def test_prefill_and_decode(processes):
    guide = Guide("docs/guides/prefill-decode.md", processes)
    await guide.start("kv_producer", says=STARTED)
    await guide.start("kv_consumer", says=STARTED)
    await guide.start("tokenplane serve")
    await guide.has_engines(2)
    timeline = (await guide.run("curl")).partition("pair: ok")[2]
    assert all(str(guide.ports[port]) in timeline for port in (8001, 8002))
    guide.assert_complete()


async def test_grpc(processes):
    program("grpcurl"), program("npm")
    guide = Guide("docs/guides/grpc.md", processes)
    await guide.start("tokenplane up")
    await guide.has_engines(1)
    assert answer_text("Hello", 1) in await guide.run("grpcurl")
    guide.write("client.py", "import grpc", language="python")
    assert answer_text("Hello", 20) in await guide.shell("python client.py")
    assert "readyEngines" in await guide.run("/api/v1/fleet")

    # A clone in which the stub generator is already installed.
    for name in ("proto", "scripts", "examples"):
        ignore = shutil.ignore_patterns("node_modules")
        shutil.copytree(ROOT / name, guide.folder / name, ignore=ignore)
    shutil.copy(ROOT / "Makefile", guide.folder)
    (guide.folder / ".build").mkdir()
    (guide.folder / ".build/stubs-venv").symlink_to(ROOT / ".build/stubs-venv")
    guide.env["MAKEFLAGS"] = ""
    await guide.shell(guide.block("make protos").strip() + " -o .build/stubs-venv/.done")
    guide.env["HOME"] = str(Path.home())  # For npm's settings and cache.
    client = guide.block("client.js").strip() + f" --control-plane 127.0.0.1:{guide.ports[50051]}"
    assert answer_text("Hello", 16) in await guide.shell(client)
    guide.assert_complete()


async def test_writing_an_engine(processes):
    guide = Guide("docs/guides/writing-an-engine.md", processes)
    guide.write("echo.py", "class Echo", language="python")
    await guide.start("tokenplane serve")
    await guide.start("python echo.py", says="")
    await guide.has_engines(1)
    assert "one two three " in await guide.run("curl")
    guide.assert_complete()


async def test_planning_a_fleet(processes):
    guide = Guide("docs/guides/simulator.md", processes)
    guide.write("trace.jsonl", "timestamp", language="json")
    assert "least_tokens" in await guide.run("--best-split")
    guide.write("agents.jsonl", "tool_tokens", language="json")
    assert "cache_aware" in await guide.run("--agents")
    guide.assert_complete()
