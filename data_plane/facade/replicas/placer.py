"""Load-balances a facade's requests over the control plane replicas. It does no I/O.

A request goes to the replica with the fewest calls among those that can serve its model. While no
replica is connected, it waits up to REPLICA_TIMEOUT_SECONDS. When the replicas' models change,
queued requests are re-evaluated, and move to a replica that can serve them.
"""

import itertools

from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.facade.replicas.request import RemoteRequest
from data_plane.facade.replicas.stream import REPLICA_TIMEOUT_SECONDS, ReplicaStream
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.request_pb2 import Request

# The retry interval for a failed-over call whose new replica is at its limit.
_RETRY_SECONDS = 0.25
# An engine attaches to all replicas within this time, so wait this long before moving a call.
_SETTLING_SECONDS = 1.0
_SHEDDING_SECONDS = 2.0


class Placer:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        # In order of connection, oldest first.
        self.streams: list[ReplicaStream] = []
        # The most recent connection error.
        self.problem = "none has answered yet"
        self._unplaced: dict[RemoteRequest, Timer] = {}
        self._next_review: Timer | None = None
        self._turns = itertools.count()

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RemoteRequest:
        call = RemoteRequest(self, request, api_key, sink)
        self.place(call)
        return call

    def unreachable(self) -> Failure:
        return Failure(REASON_UNAVAILABLE, f"no control plane is reachable: {self.problem}")

    def close(self) -> None:
        for call in list(self._unplaced):
            self._give_up(call)

    # Replicas

    def joined(self, stream: ReplicaStream) -> None:
        self.streams.append(stream)
        for call in list(self._unplaced):
            self.forget(call)
            self.place(call)
        self.served_changed()

    def lost(self, stream: ReplicaStream) -> None:
        self.streams.remove(stream)
        for call in list(stream.calls.values()):
            call.move(Failure(REASON_UNAVAILABLE, "the control plane was lost"))

    def served_changed(self) -> None:
        if self._next_review is not None:
            self._next_review.cancel()
        self._next_review = self.clock.call_later(_SETTLING_SECONDS, self._review)

    def review_soon(self) -> None:
        if self._next_review is None and len(self.streams) > 1:
            self.served_changed()

    def _review(self) -> None:
        self._next_review = None
        for call in [call for stream in self.streams for call in stream.calls.values()]:
            call.reconsider()

    # Calls

    def place(self, call: RemoteRequest) -> None:
        """Send a call to a replica, now or as soon as one connects."""
        streams = self._accepting()
        if len(streams) > 1:
            model = call.model
            streams = [each for each in streams if each not in call.refused_by] or streams
            streams = (
                [each for each in streams if each.served is None or each.serves(model)]
                # This one has engines, so it will not wait for the fleet to start.
                or [each for each in streams if each.served]
                or streams
            )
        if streams:
            call.send(self._least_busy(streams) if len(streams) > 1 else streams[0])
        else:
            call.queued(True)
            timer = self.clock.call_later(REPLICA_TIMEOUT_SECONDS, lambda: self._give_up(call))
            self._unplaced[call] = timer

    def _least_busy(self, streams: list[ReplicaStream]) -> ReplicaStream:
        """Pick the least busy replica, or round-robin if it has few calls because it sheds load."""
        stream = min(streams, key=lambda each: len(each.calls))
        if self.clock.now() - stream.shed_at < _SHEDDING_SECONDS:
            return streams[next(self._turns) % len(streams)]
        return stream

    def place_soon(self, call: RemoteRequest) -> None:
        def place() -> None:
            self.forget(call)
            self.place(call)

        self._unplaced[call] = self.clock.call_later(_RETRY_SECONDS, place)

    def forget(self, call: RemoteRequest) -> None:
        if timer := self._unplaced.pop(call, None):
            timer.cancel()

    def is_served(self, call: RemoteRequest) -> bool:
        return any(each.serves(call.model) for each in self._untried(call))

    def may_be_known(self, call: RemoteRequest) -> bool:
        return any(each.served != frozenset() for each in self._untried(call))

    def _untried(self, call: RemoteRequest) -> list[ReplicaStream]:
        return [each for each in self._accepting() if each not in call.refused_by]

    def _accepting(self) -> list[ReplicaStream]:
        return [stream for stream in self.streams if not stream.stopping]

    def _give_up(self, call: RemoteRequest) -> None:
        self.forget(call)
        call.finish(self.unreachable().end())
