"""Holding a tool call back until it is whole, so that a break falls before it.

A client cannot act on half a call, and few engines can go on inside one. So from the first piece of
a call on, all that an attempt sends waits here, in order. It is let go when the choice ends, or, if
an engine could go on between two calls, when the next call begins. If the attempt fails, what has
waited is dropped, and the client has never seen it.
"""

from collections.abc import Callable

from data_plane.contract.calls import read_calls
from data_plane.contract.deltas import NO_TOKEN, TOOL_ARGUMENTS
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End

# Beyond so many pieces, deltas are joined, so that letting them go is no flood of events.
_MOST_PIECES = 2048
_JOINED_CHARACTERS = 4096
# A call that is larger than this goes on to the client in parts.
_MOST_BYTES = 8 << 20
_PIECE_BYTES = 300

_Delta = tuple[str, int, int, float]


class Hold:
    """A sink for one attempt."""

    __slots__ = ("_bytes", "_each_call", "_is_wanted", "_open", "_sink", "_waiting")

    def __init__(self, sink: Sink, each_call: bool, is_wanted: Callable[[], bool]) -> None:
        """`is_wanted` turns false when the client leaves, which it may do on hearing any piece."""
        self._sink, self._each_call, self._is_wanted = sink, each_call, is_wanted
        #: By choice, the index of the call that is being written.
        self._open: dict[int, int] = {}
        self._waiting: list[_Delta | Output] = []
        self._bytes = 0

    def accepted(self, origin: Origin) -> None:
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if not self._open:
            if kind < TOOL_ARGUMENTS:
                self._sink.delta(text, token_id, kind, timestamp)
                return
            self._open[0] = kind - TOOL_ARGUMENTS
        last = self._waiting[-1] if len(self._waiting) > _MOST_PIECES else None
        if isinstance(last, tuple) and last[2] == kind and len(last[0]) < _JOINED_CHARACTERS:
            self._waiting[-1] = (last[0] + text, NO_TOKEN, kind, timestamp)
            self._bytes += len(text)
        else:
            self._keep((text, token_id, kind, timestamp), len(text))

    def output(self, output: Output) -> None:
        for choice in output.choices:
            numbers = _numbers_in(choice.tool_calls_json)
            is_next = numbers and min(numbers) > self._open.get(choice.index, min(numbers))
            if is_next and self._each_call and len(self._open) == 1:
                self.release()
            if choice.finish_reason:
                self._open.pop(choice.index, None)
            elif numbers:
                self._open[choice.index] = max(numbers)
        if self._open:
            # The message itself would keep the whole frame that it came in alive.
            data = output.SerializeToString()
            self._keep(Output.FromString(data), len(data))
        else:
            self._waiting.append(output)
            self.release()

    def end(self, end: End) -> None:
        """What still waits is dropped. An attempt that ends well is released first."""
        self._sink.end(end)

    def _keep(self, piece: _Delta | Output, size: int) -> None:
        self._waiting.append(piece)
        self._bytes += size + _PIECE_BYTES
        if self._bytes > _MOST_BYTES:
            self.release()

    def release(self) -> None:
        waiting, self._waiting, self._bytes = self._waiting, [], 0
        for piece in waiting:
            if not self._is_wanted():
                return
            if isinstance(piece, tuple):
                self._sink.delta(*piece)
            else:
                self._sink.output(piece)


def _numbers_in(tool_calls_json: str) -> list[int]:
    try:
        return [call.number for call in read_calls(tool_calls_json)]
    except ValueError:
        return []  # The facade tells the client what is wrong with them.
