"""Codex, Claude Code and OpenCode, run headless with what `tokenplane connect` gives them.

An agent must never see the settings or credentials of the machine that runs the tests. So it gets
its own home folder, an environment that inherits nothing, and a proxy that refuses connections.
The other settings here only turn off telemetry and updates, allow tools, and add an MCP server.
"""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.harness.processes import ROOT, Process, free_port, missing, program

_BIN = ROOT / ".build" / os.environ.get("CLIENTS", "clients") / "node_modules" / ".bin"
_RUN_SECONDS = 180


class Agent:
    #: The agent's name for `tokenplane connect`, and that of its program.
    name = executable = ""
    session_header = ""

    def __init__(self, processes):
        self._program = _BIN / self.executable
        if not self._program.exists():
            missing(f"{self.name} is not installed; `make test-clients` installs it")
        self._processes = processes
        self.home, self.work = processes.folder / "home", processes.folder / "work"
        for folder in (self.home / "tmp", self.work):
            folder.mkdir(parents=True)
        #: The shell commands and the MCP server append a line here each time that they run.
        self.runs = self.work / "runs.log"
        self.mcp_command = [sys.executable, str(Path(__file__).with_name("mcp_server.py"))]
        self.mcp_command.append(str(self.runs))
        self.env = {"HOME": str(self.home), "TMPDIR": str(self.home / "tmp"), "PWD": str(self.work)}
        self.env |= {"PATH": f"/usr/bin:/bin:{Path(program('node')).parent}", "LANG": "C.UTF-8"}
        self.env |= {"SHELL": "/bin/bash", "TERM": "dumb", "DO_NOT_TRACK": "1"}
        dead = f"http://127.0.0.1:{free_port()}"
        proxies = {"HTTP_PROXY": dead, "HTTPS_PROXY": dead, "NO_PROXY": "127.0.0.1,localhost"}
        self.env |= proxies | {name.lower(): value for name, value in proxies.items()}

    async def connect(self, url, *flags):
        """Run `tokenplane connect`, and apply what it prints as a user would."""
        command = [sys.executable, "-m", "tokenplane", "connect", self.name, url, *flags]
        done = await asyncio.to_thread(
            subprocess.run, command, env=self.env, cwd=self.work, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        if "--write" not in flags:
            self.configure(done.stdout)

    def configure(self, text):
        path = self.home / self.config_file
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def start(self, prompt, *arguments):
        command, env = self._command(prompt, arguments)
        started = self._processes.started
        log = self._processes.folder / f"process-{len(started)}.log"
        self.process = Process(command, log, self.env | env, self.work)
        started.append(self.process)

    async def finish(self):
        """Wait for the agent to exit, and return its exit status."""
        return await self.process.exited(_RUN_SECONDS)

    async def run(self, prompt, *arguments):
        self.start(prompt, *arguments)
        return await self.finish()

    def _events(self, kind):
        lines = [line for line in self.process.output.splitlines() if line.startswith("{")]
        return [event for event in map(json.loads, lines) if event.get("type") == kind]


class Codex(Agent):
    name = executable = "codex"
    session_header = "session-id"
    config_file = ".codex/config.toml"

    def _command(self, prompt, arguments):
        settings = [
            *("check_for_update_on_startup=false", "analytics.enabled=false"),
            *("feedback.enabled=false", "features.plugins=false"),
            f"mcp_servers.notes.command={json.dumps(self.mcp_command[0])}",
            f"mcp_servers.notes.args={json.dumps(self.mcp_command[1:])}",
        ]
        flags = ["--json", "--skip-git-repo-check", "--sandbox", "workspace-write"]
        flags += [word for setting in settings for word in ("-c", setting)]
        return [self._program, "exec", *flags, *arguments, prompt], {}

    @property
    def answer(self):
        items = [event["item"] for event in self._events("item.completed")]
        return [item["text"] for item in items if item["type"] == "agent_message"][-1]

    @property
    def usage(self):
        """The prompt and output tokens that the agent reports."""
        usage = self._events("turn.completed")[-1]["usage"]
        return usage["input_tokens"], usage["output_tokens"]


class ClaudeCode(Agent):
    name, executable = "claude-code", "claude"
    session_header = "x-claude-code-session-id"
    config_file = "exports.sh"

    def _command(self, prompt, arguments):
        server = {"command": self.mcp_command[0], "args": self.mcp_command[1:]}
        flags = ["--output-format", "stream-json", "--verbose", *arguments]
        flags += ["--mcp-config", json.dumps({"mcpServers": {"notes": server}})]
        flags += ["--allowedTools", "Bash,Read,Edit,Agent,mcp__notes__lookup"]
        off = ["CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER"]
        off += ["CLAUDE_CODE_DISABLE_OFFICIAL_MARKETPLACE_AUTOINSTALL"]
        off += ["DISABLE_TELEMETRY", "DISABLE_ERROR_REPORTING"]
        shell = f'[ -f ~/{self.config_file} ] && . ~/{self.config_file}; exec "$@"'
        command = ["/bin/sh", "-c", shell, "sh", self._program, "-p", prompt, *flags]
        return command, dict.fromkeys(off, "1")

    @property
    def answer(self):
        return self._events("result")[-1]["result"]

    @property
    def usage(self):
        [usage] = self._events("result")[-1]["modelUsage"].values()
        return usage["inputTokens"] + usage["cacheReadInputTokens"], usage["outputTokens"]


class OpenCode(Agent):
    name = executable = "opencode"
    session_header = "x-session-id"
    config_file = ".config/opencode/opencode.json"

    def _command(self, prompt, arguments):
        settings = {"mcp": {"notes": {"type": "local", "command": self.mcp_command}}}
        settings["enabled_providers"] = ["tokenplane"]
        off = ("AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "SHARE")
        env = {f"OPENCODE_DISABLE_{name}": "1" for name in (*off, "CLAUDE_CODE")}
        env |= {"OPENCODE_CONFIG_CONTENT": json.dumps(settings), "npm_config_offline": "true"}
        return [self._program, "run", "--format", "json", *arguments, prompt], env

    @property
    def answer(self):
        return self._events("text")[-1]["part"]["text"]

    @property
    def usage(self):
        steps = [event["part"]["tokens"] for event in self._events("step_finish")]
        prompt = sum(step["input"] + step["cache"]["read"] for step in steps)
        return prompt, sum(step["output"] + step["reasoning"] for step in steps)
