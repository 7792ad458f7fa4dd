"""Generates the Python stubs into a folder, and stages the Google protos that ours import."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
IMPORTS = ("google/api/annotations.proto", "google/api/http.proto", "google/rpc/status.proto")


def main(target: Path) -> None:
    staged = ROOT / ".build" / "imports"
    for name in IMPORTS:
        (staged / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(Path(sysconfig.get_path("purelib")) / name, staged / name)

    package = target / "tokenplane" / "v1"
    package.mkdir(parents=True, exist_ok=True)
    plugins = Path(sys.executable).parent
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}", f"-I{staged}"]
    protoc += [f"--plugin={plugins / f'protoc-gen-{name}'}" for name in ("mypy", "mypy_grpc")]
    protos = sorted((ROOT / "proto").rglob("*.proto"))
    services = [path for path in protos if "\nservice " in path.read_text()]
    for outputs, sources in (
        ([f"--python_out={target}", f"--mypy_out=quiet:{target}"], protos),
        ([f"--grpc_python_out={target}", f"--mypy_grpc_out=quiet:{target}"], services),
    ):
        subprocess.run([*protoc, *outputs, *map(str, sources)], check=True)
    (package / "__init__.py").touch()
    (package / "py.typed").touch()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
