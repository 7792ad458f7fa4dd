"""Writes reference.json: transformers' greedy answers in fp32.

It needs torch, so run it in an environment of its own, from the repository's root:

    pip install torch transformers msgspec grpcio googleapis-common-protos
    PYTHONPATH=.:gen python tests/embedded/record_reference.py
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers

from tests.harness.model import MODEL, tiny_model

QUESTIONS = (
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Translate into Chinese and add an emoji: good morning 😀",
    "Summarise: " + "The river rose all night, and the town moved its sheep uphill. " * 12,
)
PROMPTS = ("Once upon a time", "1, 1, 2, 3, 5, 8,", "Über den Wolken", "def main():\n")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TINY_CHANGES = (
    {},
    {"attention_bias": True},
    {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    {"rope_scaling": LLAMA3_ROPE, "rope_theta": 500000.0},
)


def greedy(model, prompt):
    tokens = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
    return tokens[0, len(prompt) :].tolist()


def load(source):
    return transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)


def real_answers():
    model, tokenizer = load(MODEL), transformers.AutoTokenizer.from_pretrained(MODEL)
    for text in QUESTIONS + PROMPTS:
        if chat := text in QUESTIONS:
            turns = [{"role": "user", "content": text}]
            prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
        else:
            prompt = tokenizer(text)["input_ids"]
        tokens = greedy(model, prompt)
        answer = tokenizer.decode(tokens, skip_special_tokens=True)
        counts = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
        yield {"chat": chat, "prompt": text, "text": answer, **counts}


def tiny_answers():
    for changes in TINY_CHANGES:
        with tempfile.TemporaryDirectory() as folder:
            model = load(tiny_model(Path(folder), **changes))
            yield {"changes": changes, "tokens": greedy(model, list(range(200)))}


if __name__ == "__main__":
    reference = {
        "transformers": transformers.__version__,
        "real": list(real_answers()),
        "tiny": list(tiny_answers()),
    }
    Path(__file__).with_name("reference.json").write_text(json.dumps(reference, indent=1) + "\n")
