"""A Llama whose weights are a lookup table, so that any real engine says a script with it.

No model that runs on two cores reasons or calls tools reliably. This one has one layer. Each
attention head copies the bits of one of the last 16 token ids. Each neuron of the MLP then fires
for one run of ids, and raises the logit of the token that follows that run in a script. Where no
neuron fires, the model ends its answer.

So its next token is a function of the tokens so far, as with any model, and an engine that is given
the wrong ones stops short. Where two scripts part, sampling takes either, and greedy the first.
"""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer

from tests.harness.model import model_folder

# Four tokens that SmolLM2 has no use for become the markers that Qwen3's parsers look for.
_MARKERS = {
    "<repo_name>": "<think>",
    "<reponame>": "</think>",
    "<file_sep>": "<tool_call>",
    "<filename>": "</tool_call>",
}
_BITS, _HEADS, _HEAD, _THETA = 12, 16, 32, 10_000.0
_VOCABULARY, _WIDTH, _END = 1 << _BITS, _HEADS * _HEAD, 2
# The residual stream: the number 1, the bits of this token and the 16 before it, then the outputs.
_OUTPUTS = 1 + (_HEADS + 1) * _BITS


def scripted_model(folder, scripts):
    """`scripts` has pairs: the end of a chat's last message, and the answer with its markers."""
    folder.mkdir(parents=True)
    _write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json").compile()
    table = {}
    for cue, answer in scripts:
        prompt = tokenizer.encode(f"{cue}<|im_end|>\n<|im_start|>assistant\n").ids
        tokens = [*prompt, *tokenizer.encode(answer).ids, _END]
        for at in range(len(prompt), len(tokens)):
            table.setdefault(tuple(tokens[:at][::-1][: _HEADS + 1]), {})[tokens[at]] = None
    weights = _attention() | _lookup(table)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": _VOCABULARY,
        "hidden_size": _WIDTH,
        "intermediate_size": len(weights["model.layers.0.mlp.up_proj.weight"]),
        "num_hidden_layers": 1,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-9,
        "rope_theta": _THETA,
        "tie_word_embeddings": False,
        "bos_token_id": 1,
        "eos_token_id": _END,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def with_markers(name):
    """One of SmolLM2's two tokenizer files, with markers for reasoning and tool calls."""
    text = (model_folder() / name).read_text()
    for old, new in _MARKERS.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    content = json.loads(text)
    for token in content.get("added_tokens") or content["added_tokens_decoder"].values():
        token["special"] &= token["content"] not in _MARKERS.values()
    return content


def _write_tokenizer(folder):
    """SmolLM2's first tokens, with the merges that lead to them."""
    tokenizer, config = with_markers("tokenizer.json"), with_markers("tokenizer_config.json")
    model = tokenizer["model"]
    model["vocab"] = kept = {name: id for name, id in model["vocab"].items() if id < _VOCABULARY}
    model["merges"] = [
        merge for merge in model["merges"] if "".join(merge).replace(" ", "") in kept
    ]
    config["chat_template"] = Path(__file__).with_name("chat_template.jinja").read_text()
    config["additional_special_tokens"] = []
    config.pop("vocab_size", None)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _bits(token):
    return (token >> np.arange(_BITS) & 1) * 2.0 - 1


def _zeros(*shape):
    return np.zeros(shape, np.float32)


def _unchanging_norm(ones):
    """The weights of a norm that leaves a vector with so many entries of 1 or -1 as it is."""
    return _zeros(_WIDTH) + np.float32(np.sqrt(ones / _WIDTH))


def _attention():
    """A head's query is its key turned back by a distance, so RoPE lines them up just there."""
    embeddings = _zeros(_VOCABULARY, _WIDTH)
    embeddings[:, 0] = 1
    embeddings[:, 1 : 1 + _BITS] = _bits(np.arange(_VOCABULARY)[:, None])
    q, k, v, o = (_zeros(_WIDTH, _WIDTH) for _ in range(4))
    speeds, own = _THETA ** -np.linspace(0, 1, _HEAD // 2, endpoint=False), np.arange(_BITS)
    for head in range(_HEADS):
        at, back = head * _HEAD, -(head + 1) * speeds
        q[at : at + _HEAD, 0] = 30 * np.sqrt(_HEAD) * np.concatenate([np.cos(back), np.sin(back)])
        k[at : at + _HEAD // 2, 0] = 1
        v[at + own, 1 + own] = o[1 + (head + 1) * _BITS + own, at + own] = 1
    named = dict(zip("qkvo", (q, k, v, o), strict=True))
    return {f"model.layers.0.self_attn.{name}_proj.weight": named[name] for name in named} | {
        "model.embed_tokens.weight": embeddings,
        "model.layers.0.input_layernorm.weight": _unchanging_norm(1 + _BITS),
    }


def _lookup(table):
    """A run of ids that matches opens its gate by 20, and one wrong bit shuts it by as much."""
    neurons = -(-len(table) // 64) * 64
    gate, up, down = _zeros(neurons, _WIDTH), _zeros(neurons, _WIDTH), _zeros(_WIDTH, neurons)
    head, places = _zeros(_VOCABULARY, _WIDTH), {}
    up[:, 0], head[_END, 0] = 1 / 20, 25
    for neuron, (run, followers) in enumerate(table.items()):
        gate[neuron, 0] = -20 * (len(run) * _BITS - 1)
        gate[neuron, 1 : 1 + len(run) * _BITS] = 20 * np.concatenate([_bits(id) for id in run])
        for rank, token in enumerate(followers):
            place = places.setdefault(token, _OUTPUTS + len(places))
            down[place, neuron], head[token, place] = 1 - rank / 500, 50
    return {
        "model.layers.0.post_attention_layernorm.weight": _unchanging_norm(_OUTPUTS),
        "model.layers.0.mlp.gate_proj.weight": gate,
        "model.layers.0.mlp.up_proj.weight": up,
        "model.layers.0.mlp.down_proj.weight": down,
        "model.norm.weight": _unchanging_norm(_OUTPUTS),
        "lm_head.weight": head,
    }
