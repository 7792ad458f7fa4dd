"""A model folder without weights: a family's tokenizer, chat template and configuration."""

import json
import os
from pathlib import Path

from tests.engines.families.catalog import FAMILIES

CONTEXT = 4096
_HARMONY_IDS = range(199_998, 200_019)
# Only the commonest merges are kept, since the tokenizer then loads in a fraction of the time.
_HARMONY_MERGES = 4000


def write_model(folder, name, engine, base_tokenizer):
    """FAMILY_TEMPLATES may name a folder with the makers' own templates, as NAME.jinja."""
    family, tokenizer = FAMILIES[name], json.loads(Path(base_tokenizer).read_text())
    if (family.model_type, engine) == ("gpt_oss", "vllm"):
        _use_harmony_vocabulary(tokenizer)
    else:
        ids = tokenizer["model"]["vocab"]
        for word in (*family.special.split(), *family.added.split()):
            if word not in ids:
                number = len(ids) + sum(x["id"] >= len(ids) for x in tokenizer["added_tokens"])
                _add_token(tokenizer, number, word, word in family.special.split())
    ids = {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    own = Path(os.environ.get("FAMILY_TEMPLATES", folder), f"{name}.jinja")
    files = {
        "tokenizer": tokenizer,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": family.eos,
            "bos_token": "<|endoftext|>",
            "chat_template": own.read_text() if own.exists() else family.template(),
        },
        "config": {
            "architectures": ["LlamaForCausalLM"],
            # SGLang would want gpt-oss's kernels, so its server is told of the family directly.
            "model_type": family.model_type if engine == "vllm" else "llama",
            "vocab_size": max(ids.values()) + 1,
            "eos_token_id": ids[family.eos],
            "num_hidden_layers": 2,
            "max_position_embeddings": 131_072,
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for stem, content in files.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))


def _add_token(tokenizer, number, word, special):
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer["added_tokens"].append({"id": number, "content": word, "special": special} | flags)


def _use_harmony_vocabulary(tokenizer):
    """vLLM renders and parses gpt-oss with the Harmony library, which has its own token ids."""
    from openai_harmony import HarmonyEncodingName, load_harmony_encoding
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    encoding = load_harmony_encoding(HarmonyEncodingName.HARMONY_GPT_OSS)
    letters = bytes_to_unicode()
    words = [
        "".join(letters[byte] for byte in encoding._inner.decode_bytes([number]))
        for number in range(_HARMONY_IDS.start)
    ]
    ids = {word: number for number, word in enumerate(words)}
    merges = [
        [word[:at], word[at:]]
        for word in words[:_HARMONY_MERGES]
        for at in range(1, len(word))
        if word[:at] in ids and word[at:] in ids
    ]
    tokenizer["model"] |= {"vocab": ids, "merges": merges, "ignore_merges": True}
    tokenizer["added_tokens"] = []
    for number in _HARMONY_IDS:
        _add_token(tokenizer, number, encoding.decode([number]), special=True)
