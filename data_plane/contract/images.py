"""Recognises an engine's refusal of images by a text-only model."""

import re

# The wordings of vLLM (two), SGLang, llama.cpp, Ollama and the embedded engine.
_NO_IMAGES = re.compile(
    r"is not a multimodal model|At most 0 image|only supports text input"
    r"|image input is not supported|missing data required for image input"
    r"|cannot honour messages\[\d+\]\.content\[\d+\]\.type"
)


def refuses_images(message: str) -> bool:
    return _NO_IMAGES.search(message) is not None
