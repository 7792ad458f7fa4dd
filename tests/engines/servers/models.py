"""The models that the real engines serve, all made from two small downloads.

`python -m tests.engines.servers.models` fetches and converts them, so that the tests can then run
without a network.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors.numpy import save_file

from tests.engines.servers.gguf_model import convert, float32_tensors
from tests.harness.processes import ROOT
from tests.harness.scripted_model import with_markers

#: The name under which every engine serves its model.
MODEL = "smol"
_CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_EMBEDDING_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_FILES = ["*.json", "*.txt", "model.safetensors"]


def chat_model():
    return Path(snapshot_download(_CHAT_MODEL, allow_patterns=_FILES))


def embedding_model():
    return Path(snapshot_download(_EMBEDDING_MODEL, allow_patterns=_FILES))


def gguf_file():
    path = ROOT / ".build" / "models" / "smollm2-135m-instruct-f32.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        convert(chat_model(), path.with_suffix(".part"))
        path.with_suffix(".part").rename(path)
    return path


def model_with_markers(folder):
    """Make a copy of SmolLM2 whose tokenizer has markers for reasoning and tool calls."""
    source = chat_model()
    folder.mkdir(parents=True)
    for name in ("config.json", "generation_config.json", "model.safetensors"):
        (folder / name).symlink_to((source / name).resolve())
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).write_text(json.dumps(with_markers(name)))
    return folder


def write_other_weights(path):
    """Write SmolLM2's weights with its last layers spoilt, so that it gives other answers."""
    tensors = dict(float32_tensors(chat_model() / "model.safetensors"))
    for layer in range(20, 30):
        tensors[f"model.layers.{layer}.mlp.down_proj.weight"] *= -1
    path.unlink(missing_ok=True)  # It may be a link to the download.
    save_file(tensors, path, metadata={"format": "pt"})


def write_adapter(folder, rank=8):
    """Write a LoRA adapter for SmolLM2, with random weights that are large enough to be noticed."""
    config = json.loads((chat_model() / "config.json").read_text())
    width, random, tensors = config["hidden_size"], np.random.RandomState(0), {}
    for layer in range(config["num_hidden_layers"]):
        for half, shape in (("A", (rank, width)), ("B", (width, rank))):
            name = f"base_model.model.model.layers.{layer}.self_attn.o_proj.lora_{half}.weight"
            tensors[name] = random.normal(0, 0.3, shape).astype(np.float32)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return folder


if __name__ == "__main__":
    chat_model(), embedding_model(), gguf_file()
