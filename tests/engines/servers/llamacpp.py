"""llama.cpp's llama-server."""

from tests.engines.servers.models import MODEL, gguf_file
from tests.harness.processes import free_port, program

CONTEXT = 512


def llama_server(processes, *flags, slots=2, router=False, file=None, context=CONTEXT):
    """Start a server without waiting for it. A `router` loads the model when it is asked for."""
    port, model = free_port(), ("--model", file or gguf_file(), "--alias", MODEL)
    if router:
        (folder := processes.folder / f"models-{port}").mkdir()
        (folder / f"{MODEL}.gguf").symlink_to(gguf_file())
        model = ("--models-dir", folder)
    process = processes.start(
        *(program("llama-server"), *model, "--port", port),
        *("--ctx-size", context * slots, "--parallel", slots, "--threads", 1, "--no-warmup"),
        *flags,
    )
    process.url = f"http://127.0.0.1:{port}"
    return process
