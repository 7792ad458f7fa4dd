"""`tokenplane connect`. tests/clients runs the real agents with what it prints."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import tomllib

import pytest

from tests.facade.conftest import Site
from tests.facade.engines import Scripted
from tests.harness.processes import ROOT, free_port
from tokenplane.cli.main import main

AWKWARD = 'org/it\'s "a" $(model) é'


@pytest.fixture
async def start():
    async def start(*models, **settings):
        site = await Site().start(stack, "direct", settings)
        if models:
            await site.add(Scripted(models=[{"name": x, "context_limit": n} for x, n in models]))
        return site.url

    async with contextlib.AsyncExitStack() as stack:
        yield start


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("CODEX_HOME", "CLAUDE_CONFIG_DIR", "XDG_CONFIG_HOME", "TOKENPLANE_CLIENT_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    home.mkdir()
    return home


@pytest.fixture
def connect(home, monkeypatch, capsys):
    """Runs the command, and gives its standard output, or its error if it fails."""

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["tokenplane", "connect", *words])
        try:
            main()
        except SystemExit:
            return capsys.readouterr().err
        return capsys.readouterr().out

    return lambda *words: asyncio.to_thread(run, *words)


async def test_each_agent_gets_the_models_name_and_context_and_no_file_is_written(
    start, connect, home
):
    url = await start((AWKWARD, 40_960))
    codex = tomllib.loads(await connect("codex", f"{url}/v1/"))
    assert (codex["model"], codex["model_context_window"]) == (AWKWARD, 40_960)
    provider = codex["model_providers"][codex["model_provider"]]
    assert provider["base_url"] == f"{url}/v1" and "env_key" not in provider

    exports = await connect("claude-code", url.removeprefix("http://"))
    shell = subprocess.check_output(["sh", "-c", f"{exports}env"], env={}, text=True)
    variables = dict(line.split("=", 1) for line in shell.splitlines())
    assert variables["ANTHROPIC_BASE_URL"] == url
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == AWKWARD
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "40960"
    as_json = json.loads(await connect("claude-code", url, "--json"))
    assert as_json["env"].items() <= variables.items()

    opencode = json.loads(await connect("opencode", "--url", url))
    assert opencode["model"] == f"tokenplane/{AWKWARD}"
    assert opencode["provider"]["tokenplane"]["models"][AWKWARD]["limit"]["context"] == 40_960
    assert list(home.iterdir()) == []


async def test_the_manual_shows_what_is_printed(start, connect):
    url, page = await start(("qwen3-coder", 131_072)), ROOT / "docs/guides/coding-agents.md"
    manual = page.read_text().replace("http://127.0.0.1:8000", url)
    assert await connect("codex", url) in manual
    assert await connect("claude-code", url) in manual
    [shown] = re.findall(r"```json\n(.*?)```", manual, re.DOTALL)
    assert json.loads(await connect("opencode", url)) == json.loads(shown)


async def test_errors_say_what_to_give(start, connect):
    url = await start(("a", 1000), ("b", 0))
    assert "choose a model with --model" in await connect("codex", url)
    assert "has no model 'c'; it has: a, b" in await connect("codex", url, "--model", "c")
    assert "give it with --context-tokens" in await connect("codex", url, "--model", "b")
    given = await connect("codex", url, "--model", "b", "--context-tokens", "9000")
    assert tomllib.loads(given)["model_context_window"] == 9000
    assert "lists no model" in await connect("codex", await start())
    assert "cannot list the models" in await connect("codex", f"127.0.0.1:{free_port()}")
    assert "404" in await connect("codex", f"{url}/elsewhere")
    for bad in ("ftp://127.0.0.1", "http://", "http://127.0.0.1:port", "http://u:p@127.0.0.1"):
        assert "URL must be the router's HTTP address" in await connect("codex", bad)
    assert "claude-code" in await connect("claude", url)


@pytest.mark.parametrize("agent", ["codex", "claude-code", "opencode"])
async def test_a_key_is_read_from_the_environment_and_never_shown(
    start, connect, home, monkeypatch, agent
):
    url = await start(("a", 1000), api_key=("top-secret",))
    assert "set TOKENPLANE_CLIENT_KEY" in await connect(agent, url)
    monkeypatch.setenv("TOKENPLANE_CLIENT_KEY", "top-secret")
    printed = await connect(agent, url)
    await connect(agent, url, "--write")
    [written] = [path.read_text() for path in home.rglob("*") if path.is_file()]
    for text in (printed, written):
        assert "TOKENPLANE_CLIENT_KEY" in text and "top-secret" not in text


async def test_write_keeps_the_users_settings_comments_link_and_mode(start, connect, home):
    original = '# Mine.\nmodel = "old"\n\n[mcp_servers.notes]\ncommand = "notes"  # Local.\n'
    (real := home / "dotfile").write_text(original)
    real.chmod(0o600)
    (link := home / ".codex/config.toml").parent.mkdir()
    link.symlink_to(real)
    url = await start(("a", 1000))
    for _ in range(2):
        await connect("codex", url, "--write")
    text, mine = link.read_text(), {"mcp_servers": {"notes": {"command": "notes"}}}
    assert tomllib.loads(text) == tomllib.loads(await connect("codex", url)) | mine
    assert "# Mine." in text and "# Local." in text
    assert link.is_symlink() and real.stat().st_mode & 0o777 == 0o600
    assert (home / "dotfile.before-tokenplane").read_text() == original


async def test_write_merges_json_where_the_agents_variable_points(
    start, connect, home, monkeypatch
):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home))
    (path := home / "settings.json").write_text('{"theme": "dark", "env": {"MINE": "1"}}')
    await connect("claude-code", await start(("a", 1000)), "--write")
    settings = json.loads(path.read_text())
    assert settings["theme"] == "dark"
    assert (settings["env"]["MINE"], settings["env"]["ANTHROPIC_MODEL"]) == ("1", "a")


@pytest.mark.parametrize("text", ["// A comment.\n{}", "[]", '{"provider": 1}'])
async def test_write_leaves_a_file_that_it_cannot_merge_alone(start, connect, home, text):
    (path := home / ".config/opencode/opencode.json").parent.mkdir(parents=True)
    path.write_text(text)
    assert f"cannot update {path}" in await connect("opencode", await start(("a", 9)), "--write")
    assert [each.read_text() for each in path.parent.iterdir()] == [text]
