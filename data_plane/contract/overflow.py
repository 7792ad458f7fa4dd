"""Context overflow errors: whether the prompt or the output limit is at fault, and the sizes.

Both kinds have REASON_CONTEXT_EXCEEDED, because an engine with a larger context cures either.
`Failure.param` names the output limit if the prompt alone would fit.
"""

import re
from typing import NamedTuple

from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED

OUTPUT_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

# The wordings of vLLM, SGLang, FastDeploy, llama.cpp, OpenAI and the embedded engine.
_PROMPT_TOKENS = re.compile(
    r"(\d{1,9}) (?:input tokens(?!\))|tokens from the input|in the messages|in your prompt)"
    r"|(?:input|input length|input_ids_len|request|prompt) \((?:length )?(\d{1,9})"
    r"|(?:prompt has|resulted in) (\d{1,9})",
    re.I,
)
_CONTEXT_TOKENS = re.compile(
    r"(?:(?:context (?:length|size)|model[ _]len(?:gth)?|max_total_tokens)(?: is | of | ?\(|=)"
    r"|supports at most |can be defined \[1, )(\d{1,9})",
    re.I,
)


class Sizes(NamedTuple):
    prompt: int
    context: int


def sizes_in(message: str) -> Sizes:
    """Extract the token counts from an engine's overflow message. A missing count is 0."""
    prompt, context = _PROMPT_TOKENS.search(message), _CONTEXT_TOKENS.search(message)
    prompt_tokens = int(next(filter(None, prompt.groups()))) if prompt else 0
    return Sizes(prompt_tokens, int(context[1]) if context else 0)


def is_output_limit_too_large(failure: Failure) -> bool:
    return failure.reason == REASON_CONTEXT_EXCEEDED and failure.param in OUTPUT_LIMIT_FIELDS


def is_prompt_too_long(failure: Failure) -> bool:
    """Whether the client must shorten or compact its conversation."""
    return failure.reason == REASON_CONTEXT_EXCEEDED and failure.param not in OUTPUT_LIMIT_FIELDS
