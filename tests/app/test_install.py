"""Installs the package as a user would, and runs it away from the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.harness.model import tiny_model
from tests.harness.processes import ROOT, program

PACKAGED = ("control_plane", "data_plane", "gen", "tokenplane")


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def checkout(tmp_path):
    copy = tmp_path / "checkout"
    for folder in PACKAGED:
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def install(requirement, folder):
    """Install into a new venv that reuses this one's packages, but not its .pth files."""
    venv.create(folder)
    python = folder / "bin" / "python"
    [packages] = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = (
        "--no-index",
        "--no-build-isolation",
        "--no-compile",
        "--no-deps",
        "--ignore-installed",
    )
    run(python, "-m", "pip", "install", *flags, requirement, cwd=folder)
    return folder / "bin" / "tokenplane"


def wheel(checkout):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=checkout)
    [built] = checkout.glob("dist/*.whl")
    return f"{built}[engine]"


def git_url(checkout):
    git = (program("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for step in ("init", "add .", "commit --no-gpg-sign -m test"):
        run(*git, *step.split(), cwd=checkout)
    # An older pip refuses such a URL without a host.
    return f"tokenplane[engine] @ git+file://localhost{checkout}"


@pytest.mark.parametrize("source", [wheel, git_url])
async def test_up_works_when_installed_from(source, checkout, router, tmp_path):
    command = install(source(checkout), tmp_path / "venv")
    shutil.rmtree(checkout)
    found = "import tokenplane.sdk, tokenplane.v1; print(*tokenplane.__path__)"
    assert str(ROOT / "tokenplane") not in run(
        command.with_name("python"), "-c", found, cwd=tmp_path
    )

    ports = ("--port", router.port, "--grpc-port", router.grpc_port)
    model = tiny_model(tmp_path / "model")
    up = router.processes.start(command, "up", "--model", model, *ports, cwd=tmp_path)
    await up.says("Tokenplane is ready")
    reply = await router.chat(stream=False, max_tokens=4, ignore_eos=True)
    assert reply.json["usage"]["completion_tokens"] == 4
    assert (await router.http("/dashboard")).status == 200
