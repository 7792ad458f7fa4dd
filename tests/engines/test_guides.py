"""The manual's vLLM commands against the real vLLM. tests/manual runs the guides on a mock."""

import json
import re
import shlex

from tests.engines.servers.models import MODEL
from tests.engines.servers.server import installed
from tests.harness.processes import ROOT
from tests.manual.guide import Guide, code_blocks

# Starting these servers would take GPUs, so vLLM only parses and validates their command lines.
CHECK = """
import json, sys
from vllm import envs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.reasoning import ReasoningParserManager
from vllm.tool_parsers import ToolParserManager
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for variables, arguments in json.loads(sys.argv[1]):
    assert set(variables) <= set(envs.environment_variables), variables
    serve.validate(flags := parser.parse_args(arguments))
    if flags.tool_call_parser:
        ToolParserManager.get_tool_parser(flags.tool_call_parser)
    if flags.reasoning_parser:
        ReasoningParserManager.get_reasoning_parser(flags.reasoning_parser)
"""


async def test_vllm_accepts_the_command_lines_of_the_guides(processes):
    commands = []
    for page in (ROOT / "docs/guides").glob("*.md"):
        for language, text in code_blocks(page):
            if language == "sh" and (found := re.match(r"(?s)(.*?)\bvllm (serve .*)", text)):
                variables = re.findall(r"(VLLM_\w+)=", found[1])
                commands.append((variables, shlex.split(found[2].replace("\\\n", " "))))
    assert len(commands) >= 5
    check = processes.start(installed("vllm") / "bin/python", "-c", CHECK, json.dumps(commands))
    assert await check.exited(timeout=400) == 0, check.output


async def test_the_first_guide_on_a_real_vllm(vllm, processes):
    """Only the guide's first server is running, so its second upstream is down."""
    guide = Guide("docs/guides/vllm.md", processes)
    guide.ports[8001] = int(vllm.url.rpartition(":")[2])
    await guide.start("serve --upstream")
    await guide.has_engines(1)
    request = guide.block("curl").replace("qwen3", MODEL).replace(": 200", ": 8")
    assert "data: [DONE]" in await guide.shell(request)
    assert "hello: ok" in await guide.run("tokenplane request")
    assert "is down" in await guide.run("tokenplane status")
