"""Records the output that a client has received for one choice."""

from array import array
from collections import defaultdict
from typing import Any

import msgspec

from data_plane.contract.calls import Function, ToolCall, read_calls, write_calls
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from tokenplane.v1.output_pb2 import Choice
from tokenplane.v1.request_pb2 import Progress

_read_extras = msgspec.json.Decoder(dict[str, Any] | None).decode


class ReceivedChoice:
    """The text, reasoning, tool calls and token ids sent to the client for one choice.

    They are stored as bytearrays and an array, which take a tenth of the memory of Python lists.
    """

    __slots__ = (
        "_calls",
        "deltas",
        "finish_reason",
        "has_all_ids",
        "has_role",
        "has_unknown_output",
        "hint",
        "parts",
        "token_ids",
    )

    def __init__(self) -> None:
        # Keyed by delta kind: the text, the reasoning, and each tool call's arguments.
        self.parts: defaultdict[int, bytearray] = defaultdict(bytearray)
        self.token_ids = array("i")
        self.deltas = 0
        self.finish_reason = ""
        self.hint = b""
        self.has_all_ids = True
        self.has_role = False
        # Whether the message had output of any other kind, such as audio.
        self.has_unknown_output = False
        #: The id, type and name of each tool call, by its index.
        self._calls: dict[int, ToolCall] = {}

    @property
    def begun(self) -> bool:
        has_output = self.token_ids or self.finish_reason or self._calls or self.has_unknown_output
        return bool(has_output) or any(self.parts.values())

    def add(self, choice: Choice) -> None:
        self.hint = choice.resume_hint or self.hint
        self.finish_reason = choice.finish_reason or self.finish_reason
        text, reasoning, token_ids = choice.text, choice.reasoning_content, choice.token_ids[:]
        calls, extras = choice.tool_calls_json, choice.message_extra_json
        has_calls = False
        try:
            if extras:
                reasoning = self._reasoning_in(extras) or reasoning
            has_calls = bool(calls) and self._add_calls(calls)
        except (ValueError, msgspec.DecodeError, RecursionError):
            self.has_unknown_output = True
        if text:
            self.parts[TEXT] += text.encode()
        if reasoning:
            self.parts[REASONING] += reasoning.encode()
        if text or reasoning or has_calls or token_ids:
            self.token_ids.extend(token_ids)
            self.has_all_ids &= bool(token_ids)
            self.deltas += 1

    def restore(self, progress: Progress) -> None:
        """Initialize from the progress of an answer that began on another replica."""
        self.add(
            Choice(
                text=progress.text,
                reasoning_content=progress.reasoning,
                tool_calls_json=progress.tool_calls_json,
                token_ids=progress.token_ids,
                finish_reason=progress.finish_reason,
                resume_hint=progress.resume_hint,
            )
        )
        self.deltas = progress.deltas

    def progress(self, index: int) -> Progress:
        texts = {kind: part.decode() for kind, part in self.parts.items()}
        calls = []
        with_arguments = {kind - TOOL_ARGUMENTS for kind in texts if kind >= TOOL_ARGUMENTS}
        for number in sorted(with_arguments | self._calls.keys()):
            head = self._calls.get(number) or ToolCall()
            function = Function(head.name or None, texts.get(TOOL_ARGUMENTS + number, ""))
            calls.append(ToolCall(number, head.id, head.type, function))
        return Progress(
            index=index,
            text=texts.get(TEXT, ""),
            reasoning=texts.get(REASONING, ""),
            tool_calls_json=write_calls(calls),
            token_ids=self.token_ids if self.has_all_ids else (),
            deltas=min(self.deltas, 2**32 - 1),
            finish_reason=self.finish_reason,
            resume_hint=self.hint,
        )

    def _reasoning_in(self, extras_json: str) -> str:
        """Return the message's `reasoning` extra field, which is vLLM's key for reasoning."""
        extras = _read_extras(extras_json) or {}
        reasoning = extras.pop("reasoning") if type(extras.get("reasoning")) is str else ""
        self.has_unknown_output |= any(extras.values())
        return reasoning

    def _add_calls(self, pieces_json: str) -> bool:
        pieces = read_calls(pieces_json)
        for piece in pieces:
            head = self._calls.setdefault(piece.number, piece)
            if piece.name and not head.name:
                head.function = piece.function
            if piece.arguments:
                self.parts[TOOL_ARGUMENTS + piece.number] += piece.arguments.encode()
        return bool(pieces)
