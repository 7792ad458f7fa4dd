"""Continuation: how to make an engine continue an answer that another engine began.

The `resume` package decides what to send. This part writes that in the engine's request format.
"""

from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.contract.resume_capability import REGENERATE_ONLY
from data_plane.sidecar.parts.discovery import Discovery, Part
from data_plane.sidecar.parts.markups import Markup, Support
from data_plane.sidecar.upstream.request import UpstreamRequest

# The fields that a completion request must not inherit from a chat.
_CHAT_KEYS = (
    *("messages", "chat_template", "chat_template_kwargs", "add_generation_prompt"),
    *("continue_final_message", "logprobs", "top_logprobs", "tools", "tool_choice"),
    *("parallel_tool_calls", "max_completion_tokens", "truncate_prompt_tokens"),
    *("reasoning_effort", "documents"),
)


class Continuation(Part):
    """By default an engine continues nothing, and an interrupted answer is regenerated."""

    #: The engine's resume capability, as a `Reach` value. Whether it can also continue between two
    #: tool calls depends on the model, and is probed.
    capability: ClassVar[int] = REGENERATE_ONLY
    #: Whether the engine does not report its parsers, so their output is checked against token ids.
    audits_parsers: ClassVar[bool] = False
    #: Whether the engine delays a grammar until the reasoning ends, even if it ended in the prompt.
    misses_closed_reasoning: ClassVar[bool] = False
    #: Whether a continuation's stream repeats the tool calls of the message that it continues.
    repeats_earlier_calls: ClassVar[bool] = False
    #: Whether `ignore_eos` lets the model generate end tokens, which do not appear in the text.
    generates_hidden_eos: ClassVar[bool] = True
    #: Whether the engine detokenizes its output without the prompt as context. The first token may
    #: then lose its leading space, and only token ids show how the two texts join.
    detokenizes_without_prompt: ClassVar[bool] = False

    def __init__(self, discovery: Discovery) -> None:
        super().__init__(discovery)
        #: The result of probing each model's chat template, by the model's local name.
        self.support: dict[str, Support] = {}

    @property
    def tested_markups(self) -> tuple[Markup, ...]:
        """The markups in which this engine's continuations are tested."""
        return ()

    @property
    def is_unparsed(self) -> bool:
        """Whether the engine is known to run no parser on a chat without tools."""
        return False

    @property
    def takes_chat_ids(self) -> bool:
        """Whether `chat_with_ids` works for any continuation, with the engine's parsers active."""
        return False

    def untested_reasoning_parser(self, markup: Markup) -> str:
        """The name of the engine's reasoning parser, if it is not tested with this markup."""
        return ""

    def untested_tool_parser(self, markup: Markup) -> str:
        """The name of the engine's tool parser, if it is not tested with this markup."""
        return ""

    def prompt_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """Replace the request's prompt with `ids`, which turns a chat into a completion."""
        for key in _CHAT_KEYS if request.kind == "chat" else ["truncate_prompt_tokens"]:
            request.body.pop(key, None)
        request.kind = "completion"
        request.body["prompt"] = ids

    def chat_with_ids(self, request: UpstreamRequest, ids: list[int]) -> None:
        """Replace a chat's prompt with `ids`, and keep it on the chat route."""
        raise NotImplementedError

    def grammar_fields(self, gbnf: str) -> Object:
        """The request fields that constrain the output to a GBNF grammar."""
        raise NotImplementedError

    def open_message(self, raw: str, reasoning: str, rest: str) -> Object:
        """The fields of the assistant message to continue.

        `raw` is the answer so far with its markers, and `reasoning` and `rest` are its two parts.
        """
        return {"content": raw}

    def continues_last_message(self, body: Object) -> bool:
        """Whether the client asked the engine to continue a trailing assistant message."""
        return bool(body.get("continue_final_message"))

    def as_rendered(self, last: Object) -> Object:
        """A chat's last message as the engine passes it to the template, if it is not continued."""
        return last

    async def leave_last_message_open(self, body: Object, text: str) -> bool:
        """Make the engine continue the last message, which ends with `text`. False if it cannot."""
        return False
