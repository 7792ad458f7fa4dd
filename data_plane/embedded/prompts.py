"""Tokenizes a request's prompts and checks that they fit the context."""

from data_plane.contract.failure import Failure
from data_plane.contract.requests import sampling_of
from data_plane.embedded.agent import read_agent_options
from data_plane.embedded.conversation import render_chat
from data_plane.embedded.model import Model
from data_plane.embedded.parameters import Parameters, check_tokens
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED
from tokenplane.v1.request_pb2 import Request


def read_prompts(request: Request, parameters: Parameters, model: Model) -> list[list[int]]:
    """Tokenize the prompts. Raises Failure if one is invalid or leaves no space for the output."""
    chat = request.HasField("chat")
    field = "messages" if chat else "prompt"
    sources: list[str | list[int]] = [
        prompt.text if prompt.HasField("text") else list(prompt.token_ids)
        for prompt in request.completion.prompts
    ]
    if request.chat.messages:
        sources = [render_chat(request.chat, parameters.agent, model)]
    answer = parameters.max_tokens or max(parameters.min_tokens, 1)
    keep = _tokens_to_keep(request, model.context, answer)
    prompts = [_tokens(source, chat, model)[-keep:] for source in sources]
    if not prompts or not all(prompts):
        raise Failure.invalid(f"{field} must not be empty", field)
    for prompt in prompts:
        check_tokens(prompt, model.vocabulary.size, field)
        if len(prompt) >= model.context:
            message = (
                f"the maximum context length is {model.context} tokens, but there are at least "
                f"{len(prompt)} input tokens; shorten the {field}"
            )
            raise Failure(REASON_CONTEXT_EXCEEDED, message, field)
        if len(prompt) + answer > model.context:
            raise _output_exceeds_context(request, len(prompt), answer, model.context)
    return prompts


def count_prompt(request: Request, model: Model) -> int:
    """Count a chat's prompt tokens. The prompt may be longer than the context."""
    if not request.chat.messages:
        raise Failure.invalid("messages must not be empty", "messages")
    text = render_chat(request.chat, read_agent_options(request.chat), model)
    return len(model.vocabulary.encode(text))


def _tokens_to_keep(request: Request, context: int, answer: int) -> int:
    """Return how many trailing prompt tokens `truncate_prompt_tokens` keeps. 0 means all."""
    sampling, name = sampling_of(request), "truncate_prompt_tokens"
    if not sampling.HasField("truncate_prompt_tokens"):
        return 0
    keep = sampling.truncate_prompt_tokens
    if keep in (-1, context):
        return max(context - answer, 1)
    if not 0 < keep < context:
        raise Failure.invalid(f"{name} must be -1, or from 1 to {context}", name)
    return keep


def _tokens(source: str | list[int], chat: bool, model: Model) -> list[int]:
    if isinstance(source, list):
        return source
    # This much text is at least two contexts of tokens, so anything before it need not be
    # tokenized.
    tail = source[-2 * model.context * model.vocabulary.longest_token :]
    # A chat template writes the special tokens itself.
    return model.vocabulary.encode(tail, add_special_tokens=not chat)


def _output_exceeds_context(request: Request, prompt: int, answer: int, context: int) -> Failure:
    sampling = sampling_of(request)
    limits = ("max_completion_tokens", "max_tokens", "min_tokens")
    name = next((name for name in limits if getattr(sampling, name)), "max_tokens")
    return Failure(
        REASON_CONTEXT_EXCEEDED,
        f"the maximum context length is {context} tokens, but the prompt has {prompt} "
        f"and {name} asks for {answer} more",
        name,
    )
