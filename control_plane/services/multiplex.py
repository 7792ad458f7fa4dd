"""The control plane's end of a facade's multiplexed stream."""

import asyncio

from control_plane.services.direct import DirectInference
from data_plane.access.keys import both
from data_plane.contract.deltas import TEXT, as_output
from data_plane.contract.failure import Failure
from data_plane.contract.inference import RequestHandle
from data_plane.runtime.race import first_to_end
from data_plane.wire.outbox import Assembler
from data_plane.wire.steps import StepOutbox
from data_plane.wire.stream import Stream, exchange
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE, Reason
from tokenplane.v1.inference_pb2 import MultiplexRequest, MultiplexResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End, Step


class Multiplex:
    """Its calls end with it."""

    def __init__(self, inference: DirectInference, api_key: str, max_body_bytes: int) -> None:
        self.outbox = StepOutbox(MultiplexResponse)
        self.calls: dict[int, RequestHandle | None] = {}
        self._inference = inference
        self._api_key = api_key
        # A facade has held the body to the limit. A relayed one comes with a copy of its prompt.
        self._largest_call = 2 * max_body_bytes + (4 << 20)
        self._fragments = Assembler()
        self.outbox.control(MultiplexResponse(reads_json_messages=True, resumes_parsed_output=True))

    async def run(self, stream: Stream) -> None:
        try:
            await first_to_end(exchange(stream, self.outbox, self._receive), self._show_life())
        finally:
            for id in list(self.calls):
                self._cancel(id)

    def announce_stop(self) -> None:
        self.outbox.control(MultiplexResponse(stopping=True))

    async def _show_life(self) -> None:
        while True:
            self.outbox.control(MultiplexResponse(step=Step()))
            await asyncio.sleep(1)

    def _receive(self, data: bytes) -> None:
        frame = MultiplexRequest.FromString(data)
        # Calls that end here make room for those that begin here.
        cancelled = set(frame.cancels)
        for id in cancelled:
            self._cancel(id)
        for start in frame.starts:
            if start.id in self.calls:
                raise Failure.invalid(f"call {start.id} is already open")
            if start.id in cancelled:
                continue
            self.calls[start.id] = None
            sink = _CallSink(self, start.id, start.request.typed_deltas)
            if len(data) > self._largest_call:
                self._inference.refuse(Failure(REASON_TOO_LARGE, "the request is too large"), sink)
                continue
            api_key = both(start.api_key, start.other_api_key) or self._api_key
            call = self._inference.start(start.request, api_key, sink)
            if start.id in self.calls:
                self.calls[start.id] = call
        for id in frame.pauses:
            if paused := self.calls.get(id):
                paused.pause()
        for id in frame.unpauses:
            if unpaused := self.calls.get(id):
                unpaused.unpause()
        for reason in frame.refusals:
            if reason in Reason.values():
                self._inference.refused(reason)
        if frame.HasField("fragment") and (whole := self._fragments.add(frame.fragment)):
            self._receive(whole)

    def _cancel(self, id: int) -> None:
        self._fragments.discard(id)
        self.outbox.drop(id)
        if call := self.calls.pop(id, None):
            call.cancel()


class _CallSink:
    """The sink of one call."""

    __slots__ = ("_calls", "_id", "_outbox", "_typed_deltas")

    def __init__(self, multiplex: Multiplex, id: int, typed_deltas: bool) -> None:
        self._typed_deltas = typed_deltas
        self._outbox = multiplex.outbox
        self._calls = multiplex.calls
        self._id = id

    def held(self) -> None:
        self._outbox.held(self._id)

    def accepted(self, origin: Origin) -> None:
        self._outbox.accepted(self._id, origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if kind == TEXT or self._typed_deltas:
            self._outbox.delta(self._id, text, token_id, kind, timestamp)
        else:  # The engine was not asked for it, and this caller would take it for text.
            self.output(as_output(text, token_id, kind))

    def output(self, output: Output) -> None:
        self._outbox.output(self._id, output)

    def end(self, end: End) -> None:
        del self._calls[self._id]
        self._outbox.end(self._id, end)
