"""SGLang from its own wheel. `shims/sglang` lets it start without its compiled kernels."""

import ctypes.util
import uuid

from tests.engines.servers.models import MODEL, chat_model
from tests.engines.servers.server import installed, needs_only_loopback, port_block
from tests.harness.processes import ROOT, missing

CONTEXT = 1024
ADMIN_KEY = "sglang-admin-key"


def sglang(processes, *flags, role="", ranks=1, model=None, port=0):
    """Start a server without waiting for it. The process's `url` says where it listens."""
    venv, port = installed("sglang"), port or port_block()
    env = {
        "PYTHONPATH": str(ROOT / "tests" / "engines" / "shims" / "sglang"),
        "SGLANG_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "SGLANG_PORT": str(port + 20),
        "SGLANG_USE_CPU_ENGINE": "1",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{processes.folder}/store-{uuid.uuid4()}",
        "TORCHDYNAMO_DISABLE": "1",
        "OMP_NUM_THREADS": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Compiling SGLang anew would slow every start.
    }
    if role:
        flags += _mooncake_flags(role, port + 2)
    if ranks > 1:
        flags += ("--dp-size", ranks)
        env["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, range(ranks)))
    process = processes.start(
        *(venv / "bin" / "python", "-m", "sglang.launch_server"),
        *("--model-path", model or chat_model()),
        *("--served-model-name", MODEL, "--host", "127.0.0.1", "--port", port),
        *("--nccl-port", port + 1, "--device", "cpu", "--dtype", "float32"),
        *("--attention-backend", "torch_native", "--sampling-backend", "pytorch"),
        *("--disable-overlap-schedule", "--context-length", CONTEXT, "--max-total-tokens", 4096),
        *("--enable-metrics", "--enable-cache-report", "--sleep-on-idle"),
        *flags,
        env=env,
    )
    process.url = f"http://127.0.0.1:{port}"
    return process


def _mooncake_flags(role, bootstrap_port):
    if not all(map(ctypes.util.find_library, ("ibverbs", "numa"))):
        missing("Mooncake needs the libraries libibverbs and libnuma")
    needs_only_loopback("Mooncake listens on every address")
    flags = ("--disaggregation-mode", role, "--disaggregation-transfer-backend", "mooncake_tcp")
    if role == "prefill":
        return (*flags, "--disaggregation-bootstrap-port", bootstrap_port)
    return (*flags, "--disaggregation-decode-retraction-backup", "cpu_tensor")
