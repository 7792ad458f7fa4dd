"""vLLM from its own wheel. The plugin in `shims/vllm` supplies the kernels that it lacks here.

That plugin also answers a prompt with SAY{{text}}END by that text, which lets a tiny model drive
the real reasoning and tool parsers.
"""

import json

from tests.engines.servers.models import MODEL, model_with_markers
from tests.engines.servers.server import installed, port_block

CONTEXT = 1024
PARSERS_THAT_THINK = (
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--reasoning-parser", "qwen3"),
)
PARSERS = (
    *PARSERS_THAT_THINK,
    # Otherwise the parser takes all that comes before a </think> for reasoning.
    *("--default-chat-template-kwargs", '{"enable_thinking": false}'),
)


def say(text):
    return f"SAY{{{{{text}}}}}END"


def vllm(processes, *flags, model=None, ranks=1, env=None, port=0):
    """Start a server without waiting for it. The process has a `url` and a model `folder`."""
    venv, port = installed("vllm"), port or port_block()
    folder = model or model_with_markers(processes.folder / f"model-{port}")
    if ranks > 1:
        flags += ("--data-parallel-size", ranks, "--data-parallel-address", "127.0.0.1")
        flags += ("--data-parallel-rpc-port", port + 1, "--api-server-count", 1)
    process = processes.start(
        *(venv / "bin" / "vllm", "serve", folder, "--host", "127.0.0.1", "--port", port),
        *("--served-model-name", MODEL, "--dtype", "float32", "--enforce-eager"),
        *("--max-model-len", CONTEXT, "--max-num-seqs", 8, "--block-size", 32),
        *("--kv-cache-memory-bytes", 200_000_000, "--enable-prompt-tokens-details"),
        *("-cc", '{"custom_ops": ["none"]}', "--kernel-config", '{"enable_jit_warmup": false}'),
        *flags,
        env=_environment(venv, port) | {"SHIM_SAY": str(folder)} | (env or {}),
    )
    process.url, process.folder = f"http://127.0.0.1:{port}", folder
    return process


def nixl_flags(role, lease_seconds):
    """The flags of a "kv_producer" or a "kv_consumer"."""
    config = {"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"}
    config["kv_connector_extra_config"] = {"kv_lease_duration": lease_seconds}
    return "--kv-transfer-config", json.dumps(config)


def _environment(venv, port):
    return {
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_PORT": str(port + 20),
        "VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1",
        "VLLM_NIXL_SIDE_CHANNEL_PORT": str(port + 10),
        "UCX_NET_DEVICES": "lo",
        "UCX_TLS": "tcp,self",
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "TORCHDYNAMO_DISABLE": "1",
        "VLLM_CACHE_ROOT": str(venv / "cache"),
        "VLLM_CONFIG_ROOT": str(venv / "cache"),
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "PYTHONDONTWRITEBYTECODE": "",  # Compiling vLLM anew would slow every start.
    }
