"""Ollama."""

import subprocess

from tests.engines.servers.models import MODEL, gguf_file
from tests.engines.servers.server import ready
from tests.harness.processes import free_port, program

CONTEXT = 512
_TEMPLATE = (
    "{{- range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}"
    "<|im_start|>assistant\n"
)


def ollama(processes):
    """Start Ollama, and give it the model without loading it."""
    home, address = processes.folder / "ollama", f"127.0.0.1:{free_port()}"
    home.mkdir()
    env = {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_MODELS": str(home / "models")}
    env |= {"OLLAMA_NO_CLOUD": "1", "OLLAMA_CONTEXT_LENGTH": str(CONTEXT)}
    process = processes.start(program("ollama"), "serve", env=env)
    process.url = f"http://{address}"
    ready(process, path="/")
    (home / "Modelfile").write_text(
        f'FROM {gguf_file()}\nTEMPLATE """{_TEMPLATE}"""\nPARAMETER num_thread 1\n'
    )
    subprocess.run(
        [program("ollama"), "create", MODEL], cwd=home, env=env, check=True, capture_output=True
    )
    return process
