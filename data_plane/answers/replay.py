"""Dropping what an engine writes again, for as long as it equals what the client has.

An engine that cannot go on from a break starts earlier: at the answer's beginning, or before a tool
call. Its output is compared with the client's, part by part, however the chunks divide it. Nothing
new passes until all of the old has come again. From then on the client has the beginning of the new
engine's own answer, so the rest belongs to it. Any difference ends the answer with an error.

The client keeps the ids of its tool calls. Token ids are not passed on, since equal texts need not
be made of equal tokens.
"""

from collections.abc import Callable, Iterable

import msgspec

from data_plane.contract.calls import Function, ToolCall, read_calls, write_calls
from data_plane.contract.deltas import NO_TOKEN, REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.request_pb2 import Progress
from tokenplane.v1.step_pb2 import End


class _Differs(Exception):
    pass


class _Expected:
    """What has yet to come again of one choice."""

    def __init__(self, progress: Progress) -> None:
        calls = read_calls(progress.tool_calls_json)
        texts = {TEXT: progress.text, REASONING: progress.reasoning}
        texts |= {TOOL_ARGUMENTS + call.number: call.arguments for call in calls}
        #: By kind of delta: the client's text, and how much of it has come again.
        self._texts = {kind: (text, 0) for kind, text in texts.items() if text}
        self._names = {call.number: call.name for call in calls}
        self._unseen_calls = set(self._names)
        self._has_ended = bool(progress.finish_reason)

    @property
    def is_behind(self) -> bool:
        return bool(self._texts or self._unseen_calls)

    def rest_of(self, kind: int, text: str) -> str:
        """The part of a piece that is new to the client."""
        if kind in self._texts:
            old, at = self._texts.pop(kind)
            if not old.startswith(text[: len(old) - at], at):
                raise _Differs
            if at + len(text) < len(old):
                self._texts[kind] = old, at + len(text)
            text = text[len(old) - at :]
        if kind == TEXT and self._unseen_calls and not text.strip():
            return ""  # Parsers differ in the blanks that they leave before a call.
        if text:
            self._require_room()
        return text

    def trim(self, choice: Choice) -> bool:
        """Take out of a chunk's choice what the client has. True if something is left."""
        had_output = False
        if text := choice.reasoning_content:
            had_output, choice.reasoning_content = True, self.rest_of(REASONING, text)
        is_left = bool(choice.reasoning_content)
        extras = msgspec.json.decode(choice.message_extra_json or "{}", type=dict[str, object])
        if (own := extras.get("reasoning")) and isinstance(own, str):
            rest = choice.reasoning_content if had_output else self.rest_of(REASONING, own)
            choice.message_extra_json = msgspec.json.encode(extras | {"reasoning": rest}).decode()
            had_output, is_left = True, bool(rest)
        if choice.text:
            had_output, choice.text = True, self.rest_of(TEXT, choice.text)
        if calls := read_calls(choice.tool_calls_json):
            had_output = True
            if new := [each for call in calls if (each := self._rest_of_call(call))]:
                choice.tool_calls_json, is_left = write_calls(new), True
            else:
                choice.ClearField("tool_calls_json")
        is_left |= bool(choice.text)
        if not is_left and (had_output or self.is_behind):
            del choice.logprobs[:]
        if choice.finish_reason and self.is_behind:
            raise _Differs
        return is_left or bool((choice.finish_reason or choice.logprobs) and not self._has_ended)

    def _rest_of_call(self, call: ToolCall) -> ToolCall | None:
        if (name := self._names.get(call.number)) is None:
            self._require_room()
            return call
        if call.name not in ("", name):
            raise _Differs
        self._unseen_calls.discard(call.number)
        rest = self.rest_of(TOOL_ARGUMENTS + call.number, call.arguments)
        return ToolCall(call.number, function=Function(arguments=rest)) if rest else None

    def _require_room(self) -> None:
        """Something new has come."""
        if self.is_behind or self._has_ended:
            raise _Differs


class Replay:
    """A sink for one attempt. After `on_difference` is called, nothing but the end passes."""

    __slots__ = ("_choices", "_differs", "_on_difference", "_sink")

    def __init__(
        self, sink: Sink, repeated: Iterable[Progress], on_difference: Callable[[], None]
    ) -> None:
        self._sink, self._on_difference = sink, on_difference
        self._choices = {progress.index: _Expected(progress) for progress in repeated}
        self._differs = False

    @property
    def is_behind(self) -> bool:
        """Whether the client has something that has not come again."""
        return any(expected.is_behind for expected in self._choices.values())

    def accepted(self, origin: Origin) -> None:
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        try:
            if expected := self._choices.get(0):
                text = expected.rest_of(kind, text)
        except _Differs:
            self._differ()
        if text and not self._differs:
            self._sink.delta(text, NO_TOKEN, kind, timestamp)

    def output(self, output: Output) -> None:
        had_choices = bool(output.choices)
        try:
            old = [place for place, choice in enumerate(output.choices) if not self._is_new(choice)]
        except (_Differs, ValueError, msgspec.DecodeError, RecursionError):
            self._differ()
        if self._differs:
            return
        for place in reversed(old):
            del output.choices[place]
        if output.choices or not had_choices or output.usage.total_tokens:
            self._sink.output(output)

    def end(self, end: End) -> None:
        self._sink.end(end)

    def _is_new(self, choice: Choice) -> bool:
        del choice.token_ids[:]
        expected = self._choices.get(choice.index)
        return expected is None or expected.trim(choice)

    def _differ(self) -> None:
        if not self._differs:
            self._differs = True
            self._on_difference()
