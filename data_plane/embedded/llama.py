"""The Llama forward pass, in fp32.

Matrix multiplications process the new tokens of all sequences as one batch, while attention runs
per sequence on that sequence's own KV array. The model is therefore split into one ONNX graph
between each pair of attention layers. Sequences can join and leave a batch without copying any KV.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from data_plane.embedded.config import Config, Floats
from data_plane.embedded.graph import MICROSOFT, Graph, Session
from data_plane.embedded.weights import Weights


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's new tokens. `kv` holds the `start` earlier tokens and is appended to."""

    tokens: list[int]
    start: int
    kv: Floats


class Llama:
    def __init__(self, config: Config, weights: Weights, context: int, threads: int) -> None:
        self._config = config
        builder = _Builder(config, weights, threads)
        self._embeddings = builder.embeddings()
        self._stages = [builder.stage(layer) for layer in range(config.num_hidden_layers + 1)]
        self._attention = builder.attention(context)
        self._head = builder.head(self._embeddings)
        # Two engines can exchange KV only if their layouts are equal.
        self.layout = f"fp32 {config} {weights.fingerprint}"

    def forward(self, spans: Sequence[Span]) -> Floats:
        """Write the KV of all spans, and return the hidden state of each span's last token."""
        ends = np.cumsum([len(span.tokens) for span in spans])
        hidden = self._embeddings[[token for span in spans for token in span.tokens]]
        width = self._config.num_attention_heads * self._config.head_size
        attended = np.empty((len(hidden), width), np.float32)
        (qkv,) = self._stages[0].run(None, {"hidden": hidden})
        for layer, stage in enumerate(self._stages[1:]):
            for span, end in zip(spans, ends, strict=True):
                rows = slice(end - len(span.tokens), end)
                self._attend(qkv[rows], span.kv[layer], span.start, attended[rows])
            hidden, *rest = stage.run(None, {"hidden": hidden, "attended": attended})
            qkv = rest[0] if rest else None
        last: Floats = hidden[ends - 1]
        return last

    def logits(self, hidden: Floats) -> Floats:
        logits: Floats = self._head.run(None, {"hidden": hidden})[0]
        return logits

    def _attend(self, qkv: Floats, kv: Floats, start: int, attended: Floats) -> None:
        total = np.array(start + len(qkv), np.int32)
        last = np.array([total - 1], np.int32)
        binding = self._attention.io_binding()
        binding.bind_cpu_input("qkv", qkv[None])
        binding.bind_cpu_input("last", last)
        binding.bind_cpu_input("total", total)
        binding.bind_output("attended", *_memory(attended))
        for name, half in zip(("keys", "values"), kv, strict=True):
            # Bind the same array as past and present, so that the operator appends in place.
            memory = _memory(half)
            binding.bind_input(f"past_{name}", *memory)
            binding.bind_output(name, *memory)
        self._attention.run_with_iobinding(binding)


def _memory(array: Floats) -> tuple[str, int, int, tuple[int, ...], int]:
    """Return the IOBinding arguments that describe `array` as a batch of one."""
    return "cpu", 0, TensorProto.FLOAT, (1, *array.shape), array.ctypes.data


class _Builder:
    def __init__(self, config: Config, weights: Weights, threads: int) -> None:
        self._config = config
        self._weights = weights
        self._threads = threads
        self._query_width = config.num_attention_heads * config.head_size

    def embeddings(self, name: str = "model.embed_tokens") -> Floats:
        shape = self._config.vocab_size, self._config.hidden_size
        return self._weights.read(f"{name}.weight", *shape)

    def stage(self, layer: int) -> Session:
        """Build the graph between the previous layer's attention and this layer's attention."""
        graph, outputs = Graph(), []
        hidden = graph.input("hidden")
        if layer > 0:
            hidden = self._after_attention(graph, f"model.layers.{layer - 1}", hidden)
            outputs.append(hidden)
        if layer < self._config.num_hidden_layers:
            outputs.append(self._before_attention(graph, f"model.layers.{layer}", hidden))
        return graph.session(outputs, self._threads)

    def attention(self, context: int) -> Session:
        graph, angles = Graph(), self._config.rotary_angles(context)
        outputs = ["attended", "keys", "values"]
        graph.node(
            "GroupQueryAttention",
            *(graph.input("qkv"), "", ""),
            *(graph.input("past_keys"), graph.input("past_values")),
            *(graph.input("last", TensorProto.INT32), graph.input("total", TensorProto.INT32)),
            *(graph.constant(np.cos(angles)), graph.constant(np.sin(angles))),
            outputs=outputs,
            domain=MICROSOFT,
            num_heads=self._config.num_attention_heads,
            kv_num_heads=self._config.kv_heads,
            do_rotary=1,
        )
        return graph.session(outputs, self._threads)

    def head(self, embeddings: Floats) -> Session:
        graph = Graph()
        matrix = embeddings if self._config.tie_word_embeddings else self.embeddings("lm_head")
        normed = self._norm(graph, "model.norm", graph.input("hidden"))
        logits = graph.node("Gemm", normed, graph.constant(matrix), transB=1)
        return graph.session([logits], self._threads)

    def _before_attention(self, graph: Graph, layer: str, hidden: str) -> str:
        config = self._config
        normed = self._norm(graph, f"{layer}.input_layernorm", hidden)
        kv_width = config.kv_heads * config.head_size
        parts = [
            self._linear(graph, f"{layer}.self_attn.{name}_proj", normed, width, config.hidden_size)
            for name, width in (("q", self._query_width), ("k", kv_width), ("v", kv_width))
        ]
        return graph.node("Concat", *parts, axis=1)

    def _after_attention(self, graph: Graph, layer: str, hidden: str) -> str:
        narrow, wide = self._config.hidden_size, self._config.intermediate_size
        attended = graph.input("attended")
        mixed = self._linear(
            graph, f"{layer}.self_attn.o_proj", attended, narrow, self._query_width
        )
        hidden = graph.node("Add", hidden, mixed)
        normed = self._norm(graph, f"{layer}.post_attention_layernorm", hidden)
        gate = self._linear(graph, f"{layer}.mlp.gate_proj", normed, wide, narrow)
        up = self._linear(graph, f"{layer}.mlp.up_proj", normed, wide, narrow)
        gated = graph.node("Mul", graph.node("Mul", gate, graph.node("Sigmoid", gate)), up)
        down = self._linear(graph, f"{layer}.mlp.down_proj", gated, narrow, wide)
        return graph.node("Add", hidden, down)

    def _linear(self, graph: Graph, name: str, value: str, outputs: int, inputs: int) -> str:
        operands = [self._weights.read(f"{name}.weight", outputs, inputs)]
        if f"{name}.bias" in self._weights:
            operands.append(self._weights.read(f"{name}.bias", outputs))
        return graph.node("Gemm", value, *map(graph.constant, operands), transB=1)

    def _norm(self, graph: Graph, name: str, value: str) -> str:
        scale = graph.constant(self._weights.read(f"{name}.weight", self._config.hidden_size))
        epsilon = self._config.rms_norm_eps
        return graph.node("SimplifiedLayerNormalization", value, scale, axis=-1, epsilon=epsilon)
