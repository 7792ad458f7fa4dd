"""Situations in which an agent would get stuck, start again or give up without an explanation."""

import json

import pytest

from tests.clients.agents import ClaudeCode, Codex, OpenCode
from tests.clients.files import draw
from tests.clients.rig import MODEL
from tests.clients.script import FINAL_ANSWER, TURN, Step

ONCE = "echo once | tee -a runs.log"
FILL = f"seq 4000 # {TURN}"
SHELL = {Codex: ("exec_command", "cmd"), ClaudeCode: ("Bash", "command")}
SHELL[OpenCode] = ("bash", "command")


def shell(kind, command, **options):
    tool, parameter = SHELL[kind]
    return Step(tool, {parameter: command}, **options)


async def test_claude_code_reads_a_pdf_and_continues(rig, processes):
    agent = ClaudeCode(processes)
    path = draw(agent.work / "report.pdf", "Owls hunt at night")
    await rig.start([Step("Read", {"file_path": str(path)}), shell(ClaudeCode, ONCE)])
    await agent.connect(rig.tap.url)
    agent.start("Read the report.")
    await rig.assert_undisturbed(agent)
    assert rig.model_saw("Owls hunt at night")


@pytest.mark.parametrize(
    ("kind", "tool", "parameter"),
    [
        (Codex, "view_image", "path"),
        (ClaudeCode, "Read", "file_path"),
        (OpenCode, "read", "filePath"),
    ],
)
async def test_an_image_does_not_block_a_text_only_model(rig, processes, kind, tool, parameter):
    agent = kind(processes)
    path = draw(agent.work / "picture.png", "An owl")
    await rig.start([Step(tool, {parameter: str(path)}), shell(kind, ONCE)], vision=False)
    await agent.connect(rig.tap.url)
    agent.start("Look at the picture.")
    await rig.assert_undisturbed(agent)
    assert rig.model_saw("cannot see images")


async def test_codex_waits_for_a_call_that_is_held_longer_than_its_idle_timeout(rig, processes):
    agent = Codex(processes)
    await rig.start([shell(Codex, ONCE, seconds=9)])
    await agent.connect(rig.tap.url)
    agent.start("Run it.", "-c", "model_providers.tokenplane.stream_idle_timeout_ms=4000")
    await rig.assert_undisturbed(agent)
    assert (len(rig.tap.posts), agent.runs.read_text()) == (2, "once\n")


@pytest.mark.parametrize("kind", SHELL)
async def test_an_agent_that_does_not_know_the_context_size_compacts_when_it_is_full(
    rig, processes, kind
):
    agent = kind(processes)
    await rig.start([shell(kind, FILL, fills_context=True), shell(kind, ONCE)])
    await agent.connect(rig.tap.url, "--context-tokens", "250000")
    if kind is Codex:
        config = (agent.home / agent.config_file).read_text()
        agent.configure(config.replace("model_context_window =", "#"))
    status = await agent.run("Fill the context.")
    assert status == 0 or kind is OpenCode  # OpenCode reports even an error that it recovered from.
    assert agent.answer == FINAL_ANSWER and agent.runs.read_text() == "once\n"
    assert rig.engine_log("overflow") and rig.engine_log("summary")


@pytest.mark.parametrize("kind", [Codex, ClaudeCode])
async def test_an_agent_compacts_in_time_in_a_small_context(rig, processes, kind):
    agent = kind(processes)
    steps = [
        shell(kind, f"seq 1000 # {TURN}", fills_context=True),
        *[shell(kind, ONCE + f" # {TURN}")] * 5,
    ]
    await rig.start(steps, context=32_768)
    await agent.connect(rig.tap.url)
    agent.start("Fill the context.")
    await rig.assert_undisturbed(agent)
    assert len(rig.engine_log("summary")) == 1


async def test_claude_code_runs_on_its_own_model_name_and_output_limit(rig, processes):
    agent = ClaudeCode(processes)
    await rig.start([shell(ClaudeCode, ONCE)], "--default-model", MODEL)
    agent.env |= {"ANTHROPIC_BASE_URL": rig.tap.url, "ANTHROPIC_API_KEY": "none"}
    agent.start("Run it.")
    await rig.assert_undisturbed(agent)
    assert json.loads(rig.tap.posts[0].body)["max_tokens"] > 65_536


async def test_codex_takes_the_printed_configuration_as_a_profile(rig, processes):
    agent = Codex(processes)
    agent.config_file = ".codex/tokenplane.config.toml"
    await rig.start([])
    await agent.connect(rig.tap.url)
    agent.start("Hello.", "--profile", "tokenplane")
    await rig.assert_undisturbed(agent)


async def test_codex_with_its_built_in_provider_falls_back_from_websocket_at_once(rig, processes):
    agent = Codex(processes)
    await rig.start([shell(Codex, ONCE)])
    agent.configure(f'model = "{MODEL}"\nopenai_base_url = "{rig.tap.url}/v1"\n')
    agent.env["CODEX_API_KEY"] = "none"
    assert await agent.run("Run it.") == 0
    calls = [(x.method, x.status) for x in rig.tap.exchanges if x.path == "/v1/responses"]
    assert calls == [("GET", 426), ("POST", 200), ("POST", 200)]


@pytest.mark.parametrize("context", ["model_context_window = 65536", ""], ids=["known", "unknown"])
async def test_codex_with_its_built_in_provider_has_the_router_compact(rig, processes, context):
    agent = Codex(processes)
    await rig.start([shell(Codex, FILL, fills_context=True), shell(Codex, ONCE)])
    agent.configure(f'model = "{MODEL}"\n{context}\nopenai_base_url = "{rig.tap.url}/v1"\n')
    agent.env["CODEX_API_KEY"] = "none"
    assert await agent.run("Fill the context.") == 0
    assert agent.answer == FINAL_ANSWER and agent.runs.read_text() == "once\n"
    assert {exchange.status for exchange in rig.tap.posts} == {200}
    assert any(b'"type":"compaction"' in exchange.body for exchange in rig.tap.posts)


@pytest.mark.parametrize("kind", [Codex, ClaudeCode])
async def test_an_agent_that_asks_for_its_vendors_model_shows_what_to_set(rig, processes, kind):
    agent = kind(processes)
    await rig.start([])
    agent.env |= {"ANTHROPIC_BASE_URL": rig.tap.url, "ANTHROPIC_API_KEY": "none"}
    if kind is Codex:
        agent.configure(f'openai_base_url = "{rig.tap.url}/v1"\n')
        agent.env["CODEX_API_KEY"] = "none"
    assert await agent.run("Hello.") != 0
    assert f"the fleet has: {MODEL}" in agent.process.output
    assert f"`tokenplane connect {agent.name}`" in agent.process.output


@pytest.mark.parametrize(
    ("kind", "flags"), [*((kind, ["--write"]) for kind in SHELL), (ClaudeCode, [])]
)
async def test_an_agent_sends_the_key_that_connect_refers_to(rig, processes, kind, flags):
    agent = kind(processes)
    rig.router.secret = "admin"
    await rig.start([], "--api-key", "ours", "--admin-secret", "admin")
    agent.env |= {"TOKENPLANE_CLIENT_KEY": "ours"}
    agent.env |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY"), "the-vendors")
    await agent.connect(rig.tap.url, *flags)
    agent.start("Hello.")
    await rig.assert_undisturbed(agent)
    assert not any("the-vendors" in str(exchange.headers) for exchange in rig.tap.exchanges)
