"""A vLLM platform plugin: its own CPU runner, with the C++ operations written in torch."""


def platform():
    return "vllm_cpu_shim_ops.ShimPlatform"
