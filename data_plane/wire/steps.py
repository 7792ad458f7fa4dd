"""Answers on a multiplexed stream: packed into steps at one end, handed to sinks at the other."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat

from google.protobuf.message import DecodeError, Message

from data_plane.contract.deltas import TEXT
from data_plane.contract.inference import Sink
from data_plane.wire.fields import field_head, number_field
from data_plane.wire.outbox import FRAME_BYTES, Outbox
from tokenplane.v1.engine_pb2 import AttachRequest
from tokenplane.v1.inference_pb2 import MultiplexResponse
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.step_pb2 import Dequeued, End, Event, Fragment, Queued, Reserved, Step

PROTOCOL_VERSION = 1
_DELTA_BYTES = 20  # About what the other values and the tags add to a text.
_EVENT_BYTES = 16
_LONG_TEXT = FRAME_BYTES // 4  # Characters that may be over FRAME_BYTES as UTF-8.
#: The id of an attempt or call, and the four values of its delta.
_Delta = tuple[int, str, int, int, float]


class StepOutbox(Outbox):
    """Joins the deltas and events of all requests into one frame."""

    def __init__(self, frame_type: type[AttachRequest] | type[MultiplexResponse]) -> None:
        super().__init__()
        self._frame_type = frame_type
        self._control: deque[bytes] = deque()
        self._full: deque[bytes] = deque()
        self._size = 0
        self._begin()

    def control(self, frame: AttachRequest | MultiplexResponse) -> None:
        """Send a frame that is about no request, ahead of the waiting steps."""
        self._control.append(frame.SerializeToString())
        self._wake()

    def after_steps(self, frame: AttachRequest) -> None:
        """Send a frame that is about no request, behind the waiting steps."""
        if self._size:
            self._full.append(self._seal())
        self._full.append(frame.SerializeToString())
        self._wake()

    def delta(self, id: int, text: str, token_id: int, kind: int, timestamp: float) -> None:
        size = len(text)
        if size > _LONG_TEXT or (self._lanes and id in self._lanes):
            self._send_apart(id, _packed([(id, text, token_id, kind, timestamp)]))
            return
        self._deltas.append((id, text, token_id, kind, timestamp))
        self._size = size = self._size + size + _DELTA_BYTES
        if size > FRAME_BYTES:
            self._full.append(self._seal())
        if self._on_ready is not None:
            self._wake()

    def accepted(self, id: int, origin: Origin) -> None:
        self._event(id, Event.ACCEPTED_FIELD_NUMBER, origin)

    def output(self, id: int, output: Output) -> None:
        self._event(id, Event.OUTPUT_FIELD_NUMBER, output)

    def end(self, id: int, end: End) -> None:
        self._event(id, Event.END_FIELD_NUMBER, end)

    def reserved(self, id: int) -> None:
        self._event(id, Event.RESERVED_FIELD_NUMBER, Reserved())

    def counted(self, id: int, prompt_tokens: int) -> None:
        self._event(id, Event.COUNTED_FIELD_NUMBER, Usage(prompt_tokens=prompt_tokens))

    def queued(self, id: int, is_queued: bool) -> None:
        if is_queued:
            self._event(id, Event.QUEUED_FIELD_NUMBER, Queued())
        else:
            self._event(id, Event.DEQUEUED_FIELD_NUMBER, Dequeued())

    def drop(self, id: int) -> None:
        """Stop sending the large frames of a request that the peer has cancelled."""
        self._lanes.pop(id, None)

    def _event(self, id: int, kind: int, message: Message) -> None:
        data = message.SerializeToString()
        size = len(data) + _EVENT_BYTES
        apart = size > FRAME_BYTES or id in self._lanes
        if not apart and self._size and self._size + size > FRAME_BYTES:
            self._full.append(self._seal())
        head = number_field(Event.ID_FIELD_NUMBER, id)
        if self._deltas and not apart:
            head += number_field(Event.POSITION_FIELD_NUMBER, len(self._deltas))
        head += field_head(kind, len(data))
        head = field_head(Step.EVENTS_FIELD_NUMBER, len(head) + len(data)) + head
        if apart:
            self._send_apart(id, head + data)
            return
        self._events += head, data
        self._size += size
        self._wake()

    def _send_apart(self, id: int, step: bytes) -> None:
        # What the request sent before must arrive first, so the lane waits for the sealed frames.
        if self._size and id not in self._lanes:
            self._full.append(self._seal())
        self._queue_in_lane(id, field_head(self._frame_type.STEP_FIELD_NUMBER, len(step)) + step)
        self._wake()

    def _begin(self) -> None:
        self._deltas: list[_Delta] = []
        #: The bytes of the step's events.
        self._events: list[bytes] = []
        self._size = 0

    def _seal(self) -> bytes:
        parts = self._events
        if self._deltas:
            parts.append(_packed(self._deltas))
        self._begin()
        step = b"".join(parts)
        return field_head(self._frame_type.STEP_FIELD_NUMBER, len(step)) + step

    @property
    def is_empty(self) -> bool:
        return not (self._size or self._control or self._full or self._lanes)

    def _take_small(self) -> bytes | None:
        if self._control:
            return self._control.popleft()
        if self._full:
            return self._full.popleft()
        return self._seal() if self._size else None

    def _take_from_lane(self) -> bytes | None:
        return None if self._full else super()._take_from_lane()

    def _wrap(self, fragment: Fragment) -> bytes:
        return self._frame_type(fragment=fragment).SerializeToString()


def _packed(deltas: list[_Delta]) -> bytes:
    step = Step()
    ids, texts, token_ids, kinds, timestamps = zip(*deltas, strict=True)
    step.ids.extend(ids)
    step.token_ids.extend(token_ids)
    try:
        step.texts.extend(texts)
    except ValueError:  # One request's lone surrogate must not end the stream of all.
        del step.texts[:]
        step.texts.extend(text.encode(errors="replace").decode() for text in texts)
    if any(kinds):
        step.kinds.extend(kinds)
    if any(timestamps):
        step.timestamps.extend(timestamps)
    return step.SerializeToString()


def _unpack(step: Step) -> tuple[int, Iterator[_Delta]]:
    # A slice copies a repeated field in one call; iterating over it costs a call for each item.
    if not (ids := step.ids[:]):
        return 0, iter(())
    texts, token_ids = step.texts[:], step.token_ids[:]
    kinds, timestamps, count = step.kinds[:], step.timestamps[:], len(ids)
    if {len(texts), len(token_ids), len(kinds) or count, len(timestamps) or count} != {count}:
        raise DecodeError("a step's lists of deltas differ in length")
    columns = ids, texts, token_ids, kinds or repeat(TEXT), timestamps or repeat(0.0)
    return count, zip(*columns, strict=False)


def deliver(step: Step, sinks: Mapping[int, Sink], **notices: Callable[[Event], object]) -> None:
    """Hand a step's deltas and events to the sinks, in order. Those of other ids are dropped.

    An event that is no part of an answer goes to the callback that has its name.
    """
    find = sinks.get
    count, deltas = _unpack(step)

    def deliver_deltas(most: int) -> None:
        for id, text, token_id, kind, timestamp in islice(deltas, most):
            if (sink := find(id)) is not None:
                sink.delta(text, token_id, kind, timestamp)

    done = 0
    for event in step.events[:]:
        if (position := event.position) != done:
            if not done < position <= count:
                raise DecodeError("an event's position is out of order")
            deliver_deltas(position - done)
            done = position
        if (sink := find(event.id)) is None:
            continue
        match event.WhichOneof("kind"):
            case "output":
                sink.output(event.output)
            case "end":
                sink.end(event.end)
            case "accepted":
                sink.accepted(event.accepted)
            case str(name) if name in notices:
                notices[name](event)
    if done < count:
        deliver_deltas(count - done)
