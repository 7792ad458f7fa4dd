"""Starts the scripted frontends of `tests/engines/families`."""

import contextlib

import psutil

from tests.engines.servers.models import chat_model
from tests.engines.servers.server import installed, ready
from tests.harness.processes import ROOT, free_port

_ENVIRONMENT = {
    "PYTHONPATH": f"{ROOT}:{ROOT / 'tests' / 'engines' / 'shims' / 'sglang'}",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONDONTWRITEBYTECODE": "",
    "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_USE_CPU_ENGINE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "TORCHDYNAMO_DISABLE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}


class Frontends:
    """One process that has imported an engine, and forks a server for each family."""

    def __init__(self, processes, engine):
        venv, self._folder = installed(engine), processes.folder / engine
        self._folder.mkdir()
        own = {"VLLM_CACHE_ROOT": str(venv / "cache"), "VLLM_CONFIG_ROOT": str(venv / "cache")}
        self._parent = processes.start(
            *(venv / "bin" / "python", "-m", f"tests.engines.families.{engine}_frontend"),
            *(self._folder, chat_model() / "tokenizer.json"),
            env=_ENVIRONMENT | own | ({"PYTHONPATH": str(ROOT)} if engine == "vllm" else {}),
        )

    @contextlib.contextmanager
    def serve(self, family):
        port = free_port()
        server = _Server(self._parent, self._folder / f"{family}-{port}.start", port)
        try:
            yield ready(server)
        finally:
            print(server.output[-3000:])
            if server.poll() is None:
                server.process.kill()


class _Server:
    def __init__(self, parent, request, port):
        self.url, self._parent, self._request = f"http://127.0.0.1:{port}", parent, request
        request.touch()

    @property
    def process(self):
        return psutil.Process(int(self._request.with_suffix(".pid").read_text()))

    @property
    def output(self):
        log = self._request.with_suffix(".log")
        return log.read_text(errors="replace") if log.exists() else self._parent.output

    def poll(self):
        try:
            return None if self.process.is_running() else 1
        except psutil.NoSuchProcess:
            return 1
        except (FileNotFoundError, ValueError):  # It has not been forked yet.
            return self._parent.poll()
