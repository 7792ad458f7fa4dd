"""A hedge: a second attempt at a request whose engine seems to hang.

From outside, a hung engine looks like one that is encoding a long video. So the first attempt is
never cut. The job sets it aside, still running, and queues for another engine as if for a retry.
Each attempt's output passes through a `Gate`, and the first to have output cancels the other:

    first attempt  -> Gate -> [Replay] -> [Hold] -> Transcript -> client
    second attempt -> [Replay] -> [Hold] -> Gate -> Transcript -> client

Any token lets the first attempt win, since it shows that the engine works. The second wins only
with output that is new to the client, so a regenerated answer that comes out differently ends only
the hedge.
"""

from collections.abc import Callable
from dataclasses import dataclass

from control_plane.fleet.engine import Engine
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.continuity import Continuity
from control_plane.jobs.split_attempt import SplitAttempt
from control_plane.routing.demand import Demand
from data_plane.contract.deltas import is_opening
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End


class Gate:
    """A sink that buffers an attempt's origin and role chunks until the attempt has a token."""

    def __init__(self, sink: Sink, on_token: Callable[[], None], is_wanted: Callable[[], bool]):
        """`on_token` must call `open`. `is_wanted` returns False once the client has left."""
        self._sink, self._on_token, self._is_wanted = sink, on_token, is_wanted
        #: None once the gate is open.
        self._buffered: list[Origin | Output] | None = []

    def open(self) -> None:
        buffered, self._buffered = self._buffered or [], None
        for each in buffered:
            if not self._is_wanted():
                return
            if isinstance(each, Origin):
                self._sink.accepted(each)
            else:
                self._sink.output(each)

    def accepted(self, origin: Origin) -> None:
        if self._buffered is None:
            self._sink.accepted(origin)
        else:
            self._buffered.append(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if self._buffered is None or self._win():
            self._sink.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        if self._buffered is not None and is_opening(output):
            self._buffered.append(output)
        elif self._buffered is None or self._win():
            self._sink.output(output)

    def end(self, end: End) -> None:
        self._sink.end(end)

    def _win(self) -> bool:
        self._on_token()
        return self._is_wanted()


@dataclass(slots=True)
class Hedge:
    """The first attempt, and the state of the job to restore if it wins."""

    first: Attempt | SplitAttempt
    first_gate: Gate
    continuity: Continuity | None
    demand: Demand
    #: The engines that are barred only while the hedge lasts.
    hung: frozenset[Engine]
    #: The gate of the latest second attempt, once one has started.
    second_gate: Gate | None = None
