"""The control plane's end of a Multiplex stream, which carries many calls from one facade."""

import asyncio
from collections import deque

from control_plane.services.direct import DirectInference
from control_plane.services.ingress import Ingress, parsing_bytes
from data_plane.access.keys import join_secrets
from data_plane.codec.limits import KEPT_COPIES, item_bytes
from data_plane.contract.deltas import TEXT, as_output
from data_plane.contract.failure import Failure
from data_plane.contract.inference import RequestHandle
from data_plane.runtime.budget import Charge
from data_plane.runtime.clock import Timer
from data_plane.runtime.race import first_to_end
from data_plane.wire.outbox import FRAME_BYTES, Assembler
from data_plane.wire.steps import StepOutbox
from data_plane.wire.stream import Stream, exchange
from data_plane.wire.version import WIRE_VERSION, check_wire_version
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE, Reason
from tokenplane.v1.inference_pb2 import Call, MultiplexRequest, MultiplexResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import PRIORITY_HIGH
from tokenplane.v1.step_pb2 import End, Fragment, Step

# A facade's batch of small calls stays below this size, so a larger frame holds a single call.
_MAX_BATCH_BYTES = 3 * FRAME_BYTES
_DEBOUNCE_SECONDS = 0.01
_MAX_REFUSED = 256


class Multiplex:
    """One stream and its calls, which are cancelled when it closes. Only `run` does I/O."""

    def __init__(self, inference: DirectInference, api_key: str, ingress: Ingress) -> None:
        self.outbox = StepOutbox(MultiplexResponse)
        self.calls: dict[int, RequestHandle | None] = {}
        self._inference, self._plane = inference, inference.plane
        self._api_key = api_key
        self._ingress = ingress
        # The facade has already limited the HTTP body. A relayed request also carries a copy of its
        # prompt for routing, hence the factor of two.
        self._max_call_bytes = 2 * ingress.max_body_bytes + (4 << 20)
        self._fragments = Assembler()
        #: The memory charged for each call, including calls whose fragments are still arriving.
        self._charges: dict[int, Charge] = {}
        #: Calls that were rejected before their last fragment. Their remaining fragments are
        #: dropped.
        self._refused: deque[int] = deque(maxlen=_MAX_REFUSED)
        #: Any client may open a Multiplex stream. Only one with the admin secret, as facades have,
        #: is trusted.
        self._is_trusted = inference.access.is_admin(api_key)
        self._sees_all = self._is_trusted or inference.access.facade(api_key).models is None
        self._served = self._plane.catalog.served() if self._sees_all else None
        self._next_report: Timer | None = None
        self._plane.routing.on_eligibility_change.append(self._report_soon)
        self._announcement = self._plane.processes.announcement if self._is_trusted else None
        self._access_version = inference.access.version
        self.outbox.control(
            MultiplexResponse(
                wire_version=WIRE_VERSION,
                served=self._served,
                card=self._announcement,
                requires_key=inference.access.requires_key,
            )
        )

    async def run(self, stream: Stream) -> None:
        try:
            await first_to_end(exchange(stream, self.outbox, self.receive), self._send_heartbeats())
        finally:
            self.close()

    def close(self) -> None:
        self._plane.routing.on_eligibility_change.remove(self._report_soon)
        self._plane.processes.gone(self)
        if self._next_report is not None:
            self._next_report.cancel()
        for id in [*self.calls, *self._charges]:
            self._cancel(id)

    def announce_stop(self) -> None:
        self.outbox.control(MultiplexResponse(stopping=True))

    async def _send_heartbeats(self) -> None:
        while True:
            self.outbox.control(MultiplexResponse(step=Step()))
            self._report_soon()  # Routes, keys and the announcement raise no engine event.
            await asyncio.sleep(1)

    def _report_soon(self, *_: object) -> None:
        if self._next_report is None:
            self._next_report = self._plane.clock.call_later(_DEBOUNCE_SECONDS, self._report)

    def _report(self) -> None:
        self._next_report = None
        if self._access_version != (access := self._inference.access).version:
            self._access_version = access.version
            self.outbox.control(MultiplexResponse(requires_key=access.requires_key))
        if self._is_trusted and self._announcement is not self._plane.processes.announcement:
            self._announcement = self._plane.processes.announcement
            self.outbox.control(MultiplexResponse(card=self._announcement))
        if self._sees_all and (served := self._plane.catalog.served()) != self._served:
            self._served = served
            self.outbox.control(MultiplexResponse(served=served))

    def receive(self, data: bytes) -> None:
        """Handle one frame. Raises Failure or DecodeError, which ends the stream."""
        if len(data) > _MAX_BATCH_BYTES:  # A facade would fragment this, so check its item count.
            parsing_bytes(data, MultiplexRequest.DESCRIPTOR)
        self._handle(MultiplexRequest.FromString(data), len(data))

    def _handle(self, frame: MultiplexRequest, size: int) -> None:
        if frame.HasField("process"):
            check_wire_version("the facade", frame.wire_version)
        # Cancels come first, because the starts in the same frame may need the capacity that they
        # free.
        cancelled = set(frame.cancels)
        for id in cancelled:
            self._cancel(id)
        for start in frame.starts:
            if start.id in self.calls:
                raise Failure.invalid(f"call {start.id} is already open")
            if start.id not in cancelled:
                self._start(start, size // len(frame.starts))
        for id in frame.pauses:
            if paused := self.calls.get(id):
                paused.pause()
        for id in frame.unpauses:
            if unpaused := self.calls.get(id):
                unpaused.unpause()
        for reason in frame.refusals:
            if reason in Reason.values():
                self._inference.refused(reason)
        if self._is_trusted and frame.HasField("process"):
            self._plane.processes.heard(self, f"facade {frame.process.name}", frame.process)
        if frame.HasField("fragment") and frame.fragment.id not in self._refused:
            self._add_fragment(frame.fragment)

    def _start(self, start: Call, size: int) -> None:
        id, request = start.id, start.request
        api_key = join_secrets(start.api_key, start.other_api_key) or self._api_key
        charge = Charge(
            self._ingress.budget, (api_key, min(max(request.priority, 0), PRIORITY_HIGH))
        )
        try:
            self._check_size(size)
            charge.resize(KEPT_COPIES * size + item_bytes(request))
        except Failure as failure:
            self._refuse(id, failure)
            return
        if request.forwarded_headers:
            self._ingress.drop_other_headers(request)
        if request.json_messages.is_checked:  # Any client can open a stream, and claim this.
            request.json_messages.is_checked = False
        self.calls[id], self._charges[id] = None, charge
        sink = _CallSink(self, id, request.typed_deltas)
        call = self._inference.start(request, api_key, sink, self._is_trusted and request.moved)
        if id in self.calls:
            self.calls[id] = call

    def _add_fragment(self, fragment: Fragment) -> None:
        id = fragment.id
        if id in self.calls:
            raise Failure.invalid(f"call {id} is already open")
        charge = self._charges.setdefault(id, Charge(self._ingress.budget, Multiplex))
        try:
            charge.resize(size := charge.size + len(fragment.data))
            self._check_size(size)
            if (whole := self._fragments.add(fragment)) is None:
                return
            if size > _MAX_BATCH_BYTES:
                charge.resize(parsing_bytes(whole, MultiplexRequest.DESCRIPTOR))
        except Failure as failure:
            self._cancel(id)
            self._refused.append(id)
            self._refuse(id, failure)
            return
        self.release(id)
        frame = MultiplexRequest.FromString(whole)
        del whole
        self._handle(frame, size)

    def _check_size(self, size: int) -> None:
        if size > self._max_call_bytes:
            raise Failure(REASON_TOO_LARGE, "the request is too large")

    def _refuse(self, id: int, failure: Failure) -> None:
        self._inference.refused(failure.reason)
        self.outbox.end(id, failure.end())

    def _cancel(self, id: int) -> None:
        self._fragments.discard(id)
        self.outbox.drop(id)
        self.release(id)
        if call := self.calls.pop(id, None):
            call.cancel()

    def release(self, id: int) -> None:
        if charge := self._charges.pop(id, None):
            charge.resize(0)


class _CallSink:
    """Forwards one call's events to the stream's outbox."""

    __slots__ = ("_id", "_multiplex", "_outbox", "_typed_deltas")

    def __init__(self, multiplex: Multiplex, id: int, typed_deltas: bool) -> None:
        self._typed_deltas = typed_deltas
        self._outbox = multiplex.outbox
        self._multiplex = multiplex
        self._id = id

    def queued(self, is_queued: bool) -> None:
        self._outbox.queued(self._id, is_queued)

    def accepted(self, origin: Origin) -> None:
        self._outbox.accepted(self._id, origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if kind == TEXT or self._typed_deltas:
            self._outbox.delta(self._id, text, token_id, kind, timestamp)
        else:  # This caller did not ask for typed deltas, and would mistake one for text.
            self.output(as_output(text, token_id, kind))

    def output(self, output: Output) -> None:
        self._outbox.output(self._id, output)

    def end(self, end: End) -> None:
        del self._multiplex.calls[self._id]
        self._multiplex.release(self._id)
        self._outbox.end(self._id, end)
