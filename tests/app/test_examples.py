"""The manual's examples, run as they stand but for their ports."""

import re
import sys
from pathlib import Path

from data_plane.simulated.text import answer_text
from tests.app.rig import Router
from tests.harness.model import model_folder

ROOT = Path(__file__).parents[2]


def example(page, word):
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    return block


async def test_the_readmes_story_survives_its_kill(processes):
    router = Router(processes)
    script = example("README.md", "os.kill").replace(":8000", f":{router.port}")
    env = {
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
        "TOKENPLANE_PORT": str(router.port),
        "TOKENPLANE_GRPC_PORT": str(router.grpc_port),
        "TOKENPLANE_CONTROL_PLANE": router.address,
    }
    model_folder()
    shell = processes.start("bash", "-c", script + "kill $two $router", env=env)
    assert await shell.exited() == 0
    assert re.search(r"80 output tokens.* one .* engine_lost.* two .*; ok", shell.output, re.DOTALL)


async def test_the_python_client_of_the_grpc_page(processes):
    router = Router(processes)
    await router.start("up", "--simulated")
    code = example("docs/guides/grpc.md", "import grpc").replace("127.0.0.1:50051", router.address)
    client = processes.start(sys.executable, "-c", code)
    assert await client.exited() == 0
    assert answer_text("Hello", 20) in client.output
