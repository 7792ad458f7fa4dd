"""Deduplicates regenerated output against what the client has already received.

An engine that cannot resume at the point of failure restarts earlier: at the beginning of the
answer, or before a tool call. Its output is compared with the client's, separately for text,
reasoning and each call, and regardless of chunk boundaries. Nothing is forwarded until everything
that the client has is matched. The client then holds a prefix of the new engine's own answer, so
the rest can be appended. Any mismatch fails the request.

The client keeps its original tool call ids. Token ids are not forwarded, because equal texts can
have different tokenizations.
"""

from collections.abc import Callable, Iterable

import msgspec

from data_plane.contract.calls import Function, ToolCall, read_calls, write_calls
from data_plane.contract.deltas import NO_TOKEN, REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.request_pb2 import Progress
from tokenplane.v1.step_pb2 import End


class _Mismatch(Exception):
    pass


class _Expected:
    """The output of one choice that the client has and the engine must reproduce."""

    def __init__(self, progress: Progress) -> None:
        calls = read_calls(progress.tool_calls_json)
        texts = {TEXT: progress.text, REASONING: progress.reasoning}
        texts |= {TOOL_ARGUMENTS + call.number: call.arguments for call in calls}
        # Keyed by delta kind: the client's text, and the length matched so far.
        self._texts = {kind: (text, 0) for kind, text in texts.items() if text}
        self._names = {call.number: call.name for call in calls}
        self._unseen_calls = set(self._names)
        self._has_ended = bool(progress.finish_reason)

    @property
    def is_behind(self) -> bool:
        return bool(self._texts or self._unseen_calls)

    def rest_of(self, kind: int, text: str) -> str:
        """Match a delta against the client's text, and return the part that is new."""
        if kind in self._texts:
            old, at = self._texts.pop(kind)
            if not old.startswith(text[: len(old) - at], at):
                raise _Mismatch
            if at + len(text) < len(old):
                self._texts[kind] = old, at + len(text)
            text = text[len(old) - at :]
        if kind == TEXT and self._unseen_calls and not text.strip():
            return ""  # Tool parsers differ in the whitespace that they leave before a call.
        if text:
            self._check_can_append()
        return text

    def trim(self, choice: Choice) -> bool:
        """Remove what the client already has from `choice`. Return whether anything is left."""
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
            raise _Mismatch
        return is_left or bool((choice.finish_reason or choice.logprobs) and not self._has_ended)

    def _rest_of_call(self, call: ToolCall) -> ToolCall | None:
        if (name := self._names.get(call.number)) is None:
            self._check_can_append()
            return call
        if call.name not in ("", name):
            raise _Mismatch
        self._unseen_calls.discard(call.number)
        rest = self.rest_of(TOOL_ARGUMENTS + call.number, call.arguments)
        return ToolCall(call.number, function=Function(arguments=rest)) if rest else None

    def _check_can_append(self) -> None:
        """Raise unless new output may be appended: all is matched and the choice is unfinished."""
        if self.is_behind or self._has_ended:
            raise _Mismatch


class Replay:
    """A sink that deduplicates one attempt's output.

    On a mismatch it calls `on_difference`, and from then on forwards only the end.
    """

    __slots__ = ("_choices", "_differs", "_on_difference", "_sink")

    def __init__(
        self, sink: Sink, repeated: Iterable[Progress], on_difference: Callable[[], None]
    ) -> None:
        self._sink, self._on_difference = sink, on_difference
        self._choices = {progress.index: _Expected(progress) for progress in repeated}
        self._differs = False

    @property
    def is_behind(self) -> bool:
        """Whether some of the client's output has not been reproduced yet."""
        return any(expected.is_behind for expected in self._choices.values())

    def accepted(self, origin: Origin) -> None:
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        try:
            if expected := self._choices.get(0):
                text = expected.rest_of(kind, text)
        except _Mismatch:
            self._differ()
        if text and not self._differs:
            self._sink.delta(text, NO_TOKEN, kind, timestamp)

    def output(self, output: Output) -> None:
        had_choices = bool(output.choices)
        try:
            old = [place for place, choice in enumerate(output.choices) if not self._is_new(choice)]
        except (_Mismatch, ValueError, msgspec.DecodeError, RecursionError):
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
