"""Runs the code blocks of a manual page as a reader would, in an empty folder.

A test selects each block by a piece of its text, so the commands exist only on the page. They run
unchanged, except that every port is replaced by a free one, that everything stays on loopback, and
that `vllm` and the coding agents are the stand-ins in programs/.
"""

import asyncio
import os
import re
import sys
import textwrap
from collections import defaultdict
from pathlib import Path

from tests.harness.processes import ROOT, free_port
from tests.harness.waiting import until

_BLOCK = re.compile(r"^ *```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
# The manual's ports are 8000 to 8099, 50051 to 50059, and Valkey's.
_PORT = re.compile(r"(?:(?<=:)|(?<=port )|(?<=PORT=)|(?<=port = ))(80\d\d|5005\d|6379)\b")
_HOST = re.compile(r"0\.0\.0\.0|[\w-]+\.internal")


def code_blocks(page):
    """Return the language and the text of each fenced block of a page."""
    return [
        (language, textwrap.dedent(text)) for language, text in _BLOCK.findall(page.read_text())
    ]


class Guide:
    """One reader's session with a page. Variables that `run` exports reach the later blocks."""

    def __init__(self, page, processes):
        self.processes = processes
        self.blocks = code_blocks(ROOT / page)
        self.unused = [text for language, text in self.blocks if language == "sh"]
        #: The port that replaces each port of the page.
        self.ports = defaultdict(free_port)
        self.folder = processes.folder / "home"
        self.folder.mkdir(exist_ok=True)
        path = [Path(__file__).parent / "programs", Path(sys.executable).parent]
        path += [ROOT / ".build" / name / "bin" for name in ("tools", "servers")]
        self.env = {
            "PATH": os.pathsep.join([*map(str, path), os.environ["PATH"]]),
            "HOME": str(self.folder),
            "XDG_CONFIG_HOME": str(self.folder / ".config"),
            "XDG_STATE_HOME": str(self.folder / ".local/state"),
            "CODEX_HOME": str(self.folder / ".codex"),
            "CLAUDE_CONFIG_DIR": str(self.folder / ".claude"),
            "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface")),
            # These replace the default ports.
            "TOKENPLANE_PORT": str(self.ports[8000]),
            "TOKENPLANE_GRPC_PORT": str(self.ports[50051]),
            "TOKENPLANE_CONTROL_PLANE": f"127.0.0.1:{self.ports[50051]}",
            "TOKENPLANE_URL": f"http://127.0.0.1:{self.ports[8000]}",
        }

    def block(self, text, language="sh"):
        """Return the only block of this language that contains `text`, with its ports replaced."""
        found = [code for kind, code in self.blocks if kind == language and text in code]
        assert len(found) == 1, f"{len(found)} {language} blocks contain {text!r}"
        self.unused = [code for code in self.unused if code != found[0]]
        return self.with_ports(found[0])

    def with_ports(self, text):
        return _PORT.sub(lambda port: str(self.ports[int(port[1])]), _HOST.sub("127.0.0.1", text))

    def skip(self, text):
        """Declare that a block cannot run in a test."""
        self.block(text)

    def write(self, name, text, language="toml", append=False):
        """Save a block as a file in the reader's folder."""
        with (self.folder / name).open("a" if append else "w") as file:
            file.write(self.block(text, language))

    async def run(self, text, status=0):
        """Run a block to its end, and return its stdout and stderr."""
        return await self.shell(self.block(text), status)

    async def start(self, text, says="Tokenplane is "):
        """Start a block that keeps running, as in a second terminal, and wait for that output."""
        process = self.spawn(self.block(text))
        await process.says(says)
        return process

    def spawn(self, script):
        return self.processes.start("bash", "-ec", script, env=self.env, cwd=self.folder)

    async def shell(self, script, status=0):
        """Run commands that are not on the page. They must use `with_ports` themselves."""
        saved = self.processes.folder / "environment"
        process = self.spawn(f"trap 'env -0 > {saved}' EXIT\nset -o pipefail\n{script}")
        assert await process.exited() == status, process.output
        self.env = dict(pair.split("=", 1) for pair in saved.read_text().split("\0") if pair)
        return process.output

    async def until(self, script, text):
        """Repeat a command until its output contains `text`, and return that output."""

        async def shows_text():
            output = await self.shell(f"{{ {script}\n}} || true")
            return output if text in output else await asyncio.sleep(0.2)

        return await until(shows_text)

    async def has_engines(self, count, port=8000, secret=""):
        """Wait until the router has that many ready engines. `secret` may name a variable."""
        url = f"http://127.0.0.1:{self.ports[port]}/api/v1/engines"
        ready = """grep -o '"state": *"ready"' | wc -l"""
        script = f'echo "[$(curl -s -H "x-api-key: {secret}" {url} | {ready} | tr -d " ")]"'
        await self.until(script, f"[{count}]")

    def assert_complete(self):
        """Check that every `sh` block of the page was run or skipped."""
        assert not self.unused, f"no test runs: {self.unused}"
