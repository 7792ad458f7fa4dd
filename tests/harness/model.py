"""The real model that tests run, and tiny random ones that load and answer at once."""

import functools
import json

import numpy as np
from safetensors.numpy import save_file

from data_plane.embedded.files import fetch_model
from data_plane.embedded.settings import DEFAULT_MODEL

MODEL = DEFAULT_MODEL
# In a tiny model each byte is the token of that id, and two special tokens follow.
TINY_START, TINY_END = 256, 257
_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


@functools.cache
def model_folder():
    """The real model's files, downloaded on first use."""
    return fetch_model(MODEL)


def tiny_model(folder, seed=0, **changes):
    """Write a Llama with random weights. It says random bytes, so its characters span tokens."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 258,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "eos_token_id": TINY_END,
    } | changes
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in {
        "config.json": config,
        "tokenizer.json": _byte_tokenizer(),
        "tokenizer_config.json": {"eos_token": "</s>", "chat_template": _TEMPLATE},
    }.items():
        (folder / name).write_text(json.dumps(content))
    save_file(_random_weights(seed, config.get("attention_bias")), folder / "model.safetensors")
    return folder


def _random_weights(seed, bias):
    shapes = {"model.embed_tokens.weight": (258, 64), "lm_head.weight": (258, 64)}
    shapes["model.norm.weight"] = (64,)
    for layer in ("model.layers.0", "model.layers.1"):
        for name, width in {"q": 64, "k": 32, "v": 32, "o": 64}.items():
            shapes[f"{layer}.self_attn.{name}_proj.weight"] = (width, 64)
            if bias:
                shapes[f"{layer}.self_attn.{name}_proj.bias"] = (width,)
        for name, shape in {"gate": (96, 64), "up": (96, 64), "down": (64, 96)}.items():
            shapes[f"{layer}.mlp.{name}_proj.weight"] = shape
        for name in ("input", "post_attention"):
            shapes[f"{layer}.{name}_layernorm.weight"] = (64,)
    random = np.random.RandomState(seed)  # Its stream is frozen, unlike default_rng's.
    return {
        name: random.normal("norm" in name, 0.25, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def _byte_tokenizer():
    hidden = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
    names = [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": name, "special": True, **flags}
            for token, name in ((TINY_START, "<s>"), (TINY_END, "</s>"))
        ],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {"type": "BPE", "vocab": {n: i for i, n in enumerate(names)}, "merges": []},
    }
