"""Batches request starts, cancellations and pauses into frames of a multiplexed stream."""

from collections import deque

from data_plane.wire.fields import field_head
from data_plane.wire.outbox import FRAME_BYTES, Outbox
from tokenplane.v1.engine_pb2 import AttachResponse, Start
from tokenplane.v1.inference_pb2 import Call, MultiplexRequest
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import Fragment

Frame = AttachResponse | MultiplexRequest

# These field numbers are the same in both frame types, and in both Start and Call.
_STARTS, _REQUEST = AttachResponse.STARTS_FIELD_NUMBER, Start.REQUEST_FIELD_NUMBER


class RequestOutbox(Outbox):
    """The send queue of the end that starts requests.

    Concatenating serialized protobufs merges them, so batching needs no extra copy. Cancellations
    and pauses overtake queued starts, but never the start of their own request.
    """

    def __init__(self, frame_type: type[Frame]) -> None:
        super().__init__()
        self._frame_type = frame_type
        self._starts: dict[int, bytes] = {}
        self._control: deque[bytes] = deque()
        self._cancels: list[int] = []
        self._paused: dict[int, bool] = {}

    def start(self, start: Start | Call, request: Request) -> None:
        """Queue a start. The request is appended as bytes, which avoids copying the prompt."""
        body = request.SerializeToString()
        head = start.SerializeToString() + field_head(_REQUEST, len(body))
        head = field_head(_STARTS, len(head) + len(body)) + head
        if len(body) > FRAME_BYTES:
            self._queue_in_lane(start.id, head, body)
        else:
            self._starts[start.id] = head + body
        self._wake()

    def control(self, frame: Frame) -> None:
        """Queue a frame that is safe to merge: only repeated fields, or the welcome."""
        self._control.append(frame.SerializeToString())
        self._wake()

    def cancel(self, id: int) -> None:
        self._starts.pop(id, None)
        self._lanes.pop(id, None)
        self._paused.pop(id, None)
        self._cancels.append(id)
        self._wake()

    def pause(self, id: int, paused: bool) -> None:
        self._paused[id] = paused
        self._wake()

    @property
    def is_empty(self) -> bool:
        return not (self._starts or self._control or self._cancels or self._paused or self._lanes)

    def _take_small(self) -> bytes | None:
        if not (self._starts or self._control or self._cancels or self._paused):
            return None
        parts = list(self._control)
        self._control.clear()
        size = 0
        while self._starts and size < FRAME_BYTES:
            parts.append(self._starts.pop(next(iter(self._starts))))
            size += len(parts[-1])
        if self._cancels or self._paused:
            frame = self._frame_type(cancels=self._cancels)
            self._cancels = []
            for id in [id for id in self._paused if id not in self._starts]:
                if id not in self._lanes:
                    (frame.pauses if self._paused.pop(id) else frame.unpauses).append(id)
            parts.append(frame.SerializeToString())
        return b"".join(parts) or None

    def _take_from_lane(self) -> bytes | None:
        # Send cancellations first, so that the peer frees a reassembly slot before it is reused.
        return None if self._cancels else super()._take_from_lane()

    def _wrap(self, fragment: Fragment) -> bytes:
        return self._frame_type(fragment=fragment).SerializeToString()
