"""Reads a model's config.json and checks that the embedded engine supports the model."""

import math
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from data_plane.contract.failure import StartupError

Floats = NDArray[np.float32]
_Size = Annotated[int, msgspec.Meta(gt=0)]
_Shape = TypeVar("_Shape")


class _Rope(msgspec.Struct):
    rope_type: str = ""
    type: str = "default"
    rope_theta: float | None = None
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @property
    def kind(self) -> str:
        return self.rope_type or self.type


class Config(msgspec.Struct):
    """The fields of a Llama config.json that the engine uses, with transformers' defaults."""

    vocab_size: _Size
    hidden_size: _Size
    intermediate_size: _Size
    num_hidden_layers: _Size
    num_attention_heads: _Size
    num_key_value_heads: _Size | None = None
    head_dim: _Size | None = None
    max_position_embeddings: _Size = 2048
    rms_norm_eps: float = 1e-6
    hidden_act: str = "silu"
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None
    quantization_config: dict[str, Any] | None = None

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def kv_bytes_per_token(self) -> int:
        return math.prod(self.kv_shape(1)) * np.float32().itemsize

    @property
    def rope(self) -> _Rope:
        return self.rope_parameters or self.rope_scaling or _Rope()

    def kv_shape(self, tokens: int) -> tuple[int, ...]:
        """Return the shape of a KV array: (layers, key/value, heads, tokens, channels)."""
        return self.num_hidden_layers, 2, self.kv_heads, tokens, self.head_size

    def rotary_angles(self, positions: int) -> Floats:
        """Return the RoPE angle for each position and pair of channels."""
        rope = self.rope
        exponents = np.arange(0, self.head_size, 2) / self.head_size
        frequencies = (rope.rope_theta or self.rope_theta) ** -exponents
        if rope.kind == "linear":
            frequencies /= rope.factor
        elif rope.kind == "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            span = rope.high_freq_factor - rope.low_freq_factor
            kept = np.clip((turns - rope.low_freq_factor) / span, 0, 1)
            frequencies *= kept + (1 - kept) / rope.factor
        return np.outer(np.arange(positions, dtype=np.float32), frequencies.astype(np.float32))


class _Identity(msgspec.Struct):
    model_type: str = "unknown"
    architectures: list[str] | None = None


def read_config(folder: Path) -> Config:
    """Read config.json. Raises a StartupError that names any unsupported feature."""
    identity = read_json(folder / "config.json", _Identity)
    names = identity.architectures or [identity.model_type]
    if names not in (["LlamaForCausalLM"], ["llama"]):
        raise _unsupported(f"the architecture {', '.join(names)}: it runs only LlamaForCausalLM")
    config = read_json(folder / "config.json", Config)
    if config.rope.kind not in ("default", "linear", "llama3"):
        raise _unsupported(f"rope scaling of the type {config.rope.kind}")
    if config.hidden_act != "silu":
        raise _unsupported(f"the activation {config.hidden_act}")
    if config.quantization_config:
        raise _unsupported("quantized weights")
    if config.head_size % 16:
        raise _unsupported(f"attention heads of size {config.head_size}: it needs a multiple of 16")
    return config


def read_json(path: Path, shape: type[_Shape]) -> _Shape:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, msgspec.DecodeError) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else problem
        raise StartupError(f"cannot read {path}: {cause}; give a complete model") from None


def _unsupported(what: str) -> StartupError:
    return StartupError(
        f"the embedded engine cannot run {what}; "
        "choose another --model, or serve this one elsewhere and use `tokenplane attach`"
    )
