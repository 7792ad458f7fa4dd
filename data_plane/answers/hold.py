"""Buffers a tool call until it is complete, so that an engine failure never splits one.

A client cannot use half a call, and few engines can resume inside one. So once a call starts, all
output of the attempt is buffered in order. The buffer is released when the choice finishes or, if
engines can resume between calls, when the next call starts. If the attempt fails, the buffer is
discarded and the client never sees it.
"""

from collections.abc import Callable

from data_plane.contract.calls import read_calls
from data_plane.contract.deltas import NO_TOKEN, TOOL_ARGUMENTS
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End

# Past this many buffered items, deltas are merged so that a release does not flood the client.
_MAX_ITEMS = 2048
_JOINED_CHARACTERS = 4096
# A call larger than this is released to the client in parts.
_MAX_BYTES = 8 << 20
_ITEM_OVERHEAD_BYTES = 300

_Delta = tuple[str, int, int, float]


class Hold:
    """A sink that buffers one attempt's tool calls before passing them on."""

    __slots__ = ("_buffered", "_bytes", "_each_call", "_is_wanted", "_open", "_sink")

    def __init__(self, sink: Sink, each_call: bool, is_wanted: Callable[[], bool]) -> None:
        """`each_call` releases the buffer between calls, instead of only when the choice finishes.

        `is_wanted` returns False once the client has disconnected, which can happen during a
        release.
        """
        self._sink, self._each_call, self._is_wanted = sink, each_call, is_wanted
        # For each choice, the index of the tool call in progress.
        self._open: dict[int, int] = {}
        self._buffered: list[_Delta | Output] = []
        self._bytes = 0

    def accepted(self, origin: Origin) -> None:
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if not self._open:
            if kind < TOOL_ARGUMENTS:
                self._sink.delta(text, token_id, kind, timestamp)
                return
            self._open[0] = kind - TOOL_ARGUMENTS
        last = self._buffered[-1] if len(self._buffered) > _MAX_ITEMS else None
        if isinstance(last, tuple) and last[2] == kind and len(last[0]) < _JOINED_CHARACTERS:
            self._buffered[-1] = (last[0] + text, NO_TOKEN, kind, timestamp)
            self._bytes += len(text)
        else:
            self._buffer((text, token_id, kind, timestamp), len(text))

    def output(self, output: Output) -> None:
        for choice in output.choices:
            indexes = _call_indexes(choice.tool_calls_json)
            is_next = indexes and min(indexes) > self._open.get(choice.index, min(indexes))
            if is_next and self._each_call and len(self._open) == 1:
                self.release()
            if choice.finish_reason:
                self._open.pop(choice.index, None)
            elif indexes:
                self._open[choice.index] = max(indexes)
        if self._open:
            # Buffer a copy, because the original would keep its entire frame in memory.
            data = output.SerializeToString()
            self._buffer(Output.FromString(data), len(data))
        else:
            self._buffered.append(output)
            self.release()

    def end(self, end: End) -> None:
        """Discard the buffer. For a successful attempt, call `release` first."""
        self._sink.end(end)

    def _buffer(self, item: _Delta | Output, size: int) -> None:
        self._buffered.append(item)
        self._bytes += size + _ITEM_OVERHEAD_BYTES
        if self._bytes > _MAX_BYTES:
            self.release()

    def release(self) -> None:
        buffered, self._buffered, self._bytes = self._buffered, [], 0
        for item in buffered:
            if not self._is_wanted():
                return
            if isinstance(item, tuple):
                self._sink.delta(*item)
            else:
                self._sink.output(item)


def _call_indexes(tool_calls_json: str) -> list[int]:
    try:
        return [call.number for call in read_calls(tool_calls_json)]
    except ValueError:
        return []  # The facade reports malformed calls to the client.
