"""Which replica gets a request: the least busy that can serve its model. It does no I/O."""

import itertools

from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.facade.replicas.request import RemoteRequest
from data_plane.facade.replicas.stream import PATIENCE_SECONDS, ReplicaStream
from data_plane.runtime.clock import Clock, Timer
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.request_pb2 import Request

# How often a moved call asks again at a replica that is at its limit.
_ROOM_SECONDS = 0.25
# An engine reaches all replicas within this time. A call that waits does not move for less.
_SETTLING_SECONDS = 1.0
_SHEDDING_SECONDS = 2.0


class Placer:
    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        #: The one that has been there longest first.
        self.streams: list[ReplicaStream] = []
        #: What went wrong with the last replica.
        self.problem = "none has answered yet"
        self._stranded: dict[RemoteRequest, Timer] = {}
        self._next_look: Timer | None = None
        self._turns = itertools.count()

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RemoteRequest:
        call = RemoteRequest(self, request, api_key, sink)
        self.place(call)
        return call

    def unreachable(self) -> Failure:
        return Failure(REASON_UNAVAILABLE, f"no control plane is reachable: {self.problem}")

    def close(self) -> None:
        for call in list(self._stranded):
            self._give_up(call)

    # Replicas

    def joined(self, stream: ReplicaStream) -> None:
        self.streams.append(stream)
        for call in list(self._stranded):
            self.forget(call)
            self.place(call)
        self.served_changed()

    def lost(self, stream: ReplicaStream) -> None:
        self.streams.remove(stream)
        for call in list(stream.calls.values()):
            call.move(Failure(REASON_UNAVAILABLE, "the control plane was lost"))

    def served_changed(self) -> None:
        if self._next_look is not None:
            self._next_look.cancel()
        self._next_look = self.clock.call_later(_SETTLING_SECONDS, self._look)

    def look_soon(self) -> None:
        if self._next_look is None and len(self.streams) > 1:
            self.served_changed()

    def _look(self) -> None:
        self._next_look = None
        for call in [call for stream in self.streams for call in stream.calls.values()]:
            call.reconsider()

    # Calls

    def place(self, call: RemoteRequest) -> None:
        """Send it to a replica, now or when there is one."""
        streams = self._accepting()
        if len(streams) > 1:
            model = call.model
            streams = [each for each in streams if each not in call.refused_by] or streams
            streams = (
                [each for each in streams if each.served is None or each.serves(model)]
                or [each for each in streams if each.served]  # It will not wait for a whole fleet.
                or streams
            )
        if streams:
            call.send(self._least_busy(streams) if len(streams) > 1 else streams[0])
        else:
            call.queued(True)
            timer = self.clock.call_later(PATIENCE_SECONDS, lambda: self._give_up(call))
            self._stranded[call] = timer

    def _least_busy(self, streams: list[ReplicaStream]) -> ReplicaStream:
        """One that sheds an overload has few calls for that reason, so then they take turns."""
        stream = min(streams, key=lambda each: len(each.calls))
        if self.clock.now() - stream.shed_at < _SHEDDING_SECONDS:
            return streams[next(self._turns) % len(streams)]
        return stream

    def place_soon(self, call: RemoteRequest) -> None:
        def place() -> None:
            self.forget(call)
            self.place(call)

        self._stranded[call] = self.clock.call_later(_ROOM_SECONDS, place)

    def forget(self, call: RemoteRequest) -> None:
        if timer := self._stranded.pop(call, None):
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
