"""Encodes and decodes steps, the frames that carry answers on a multiplexed stream.

A step batches the output of all requests. Deltas are stored in columns (ids, texts, token ids and
so on), which is much cheaper than one message per token. Everything else is an event, whose
`position` is the number of deltas that precede it. `deliver` uses that to restore the order.
"""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import islice, repeat
from typing import Protocol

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
_DELTA_BYTES = 20  # The approximate overhead of a delta's other values and tags.
_EVENT_BYTES = 16
_LONG_TEXT = FRAME_BYTES // 4  # A longer text may exceed FRAME_BYTES as UTF-8.
# An attempt or call id, followed by the delta's text, token id, kind and timestamp.
_Delta = tuple[int, str, int, int, float]


class AttemptSink(Sink, Protocol):
    """Receives what an engine sends about one attempt."""

    def reserved(self) -> None:
        """The engine has reserved a slot for the attempt, or has received a poison trial."""

    def counted(self, prompt_tokens: int) -> None:
        """The engine has reported the length of the prompt."""


class StepOutbox(Outbox):
    """The send queue of the end that answers. It batches all deltas and events into steps."""

    def __init__(self, frame_type: type[AttachRequest] | type[MultiplexResponse]) -> None:
        super().__init__()
        self._frame_type = frame_type
        self._control: deque[bytes] = deque()
        self._sealed: deque[bytes] = deque()
        self._size = 0
        self._begin()

    def control(self, frame: AttachRequest | MultiplexResponse) -> None:
        """Queue a frame that belongs to no request, ahead of the pending steps."""
        self._control.append(frame.SerializeToString())
        self._wake()

    def after_steps(self, frame: AttachRequest) -> None:
        """Queue a frame that belongs to no request, behind the pending steps."""
        if self._size:
            self._sealed.append(self._seal())
        self._sealed.append(frame.SerializeToString())
        self._wake()

    def delta(self, id: int, text: str, token_id: int, kind: int, timestamp: float) -> None:
        size = len(text)
        if size > _LONG_TEXT or (self._lanes and id in self._lanes):
            self._send_in_lane(id, _packed([(id, text, token_id, kind, timestamp)]))
            return
        self._deltas.append((id, text, token_id, kind, timestamp))
        self._size = size = self._size + size + _DELTA_BYTES
        if size > FRAME_BYTES:
            self._sealed.append(self._seal())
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
        in_lane = size > FRAME_BYTES or id in self._lanes
        if not in_lane and self._size and self._size + size > FRAME_BYTES:
            self._sealed.append(self._seal())
        head = number_field(Event.ID_FIELD_NUMBER, id)
        if self._deltas and not in_lane:
            head += number_field(Event.POSITION_FIELD_NUMBER, len(self._deltas))
        head += field_head(kind, len(data))
        head = field_head(Step.EVENTS_FIELD_NUMBER, len(head) + len(data)) + head
        if in_lane:
            self._send_in_lane(id, head + data)
            return
        self._events += head, data
        self._size += size
        self._wake()

    def _send_in_lane(self, id: int, step: bytes) -> None:
        # The request's earlier output must arrive first. Seal it, since lanes wait for sealed
        # steps.
        if self._size and id not in self._lanes:
            self._sealed.append(self._seal())
        self._queue_in_lane(id, field_head(self._frame_type.STEP_FIELD_NUMBER, len(step)) + step)
        self._wake()

    def _begin(self) -> None:
        self._deltas: list[_Delta] = []
        # The current step's serialized events.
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
        return not (self._size or self._control or self._sealed or self._lanes)

    def _take_small(self) -> bytes | None:
        if self._control:
            return self._control.popleft()
        if self._sealed:
            return self._sealed.popleft()
        return self._seal() if self._size else None

    def _take_from_lane(self) -> bytes | None:
        return None if self._sealed else super()._take_from_lane()

    def _wrap(self, fragment: Fragment) -> bytes:
        return self._frame_type(fragment=fragment).SerializeToString()


def _packed(deltas: list[_Delta]) -> bytes:
    step = Step()
    ids, texts, token_ids, kinds, timestamps = zip(*deltas, strict=True)
    step.ids.extend(ids)
    step.token_ids.extend(token_ids)
    try:
        step.texts.extend(texts)
    except ValueError:  # A lone surrogate in one request must not break the shared stream.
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
    """Dispatch a step's deltas and events to their sinks, in order. Unknown ids are dropped.

    An event that is not part of an answer goes to the callback in `notices` with its name.
    """
    find = sinks.get
    count, deltas = _unpack(step)

    def deliver_deltas(limit: int) -> None:
        for id, text, token_id, kind, timestamp in islice(deltas, limit):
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
