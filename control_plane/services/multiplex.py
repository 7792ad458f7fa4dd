"""The control plane's end of a facade's multiplexed stream."""

import asyncio

from control_plane.services.direct import DirectInference
from data_plane.transport.failure import Failure
from data_plane.transport.outbox import Assembler
from data_plane.transport.seam import Call
from data_plane.transport.steps import StepOutbox
from data_plane.transport.stream import Stream, first_to_end
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE, Reason
from tokenplane.v1.inference_pb2 import MultiplexRequest, MultiplexResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End, Step


class Multiplex:
    """Its calls end with it."""

    def __init__(self, inference: DirectInference, api_key: str, max_body_bytes: int) -> None:
        self.outbox = StepOutbox(MultiplexResponse)
        self.calls: dict[int, Call | None] = {}
        self._inference = inference
        self._api_key = api_key
        # A facade has held the body to the limit. A relayed one comes with a copy of its prompt.
        self._largest_call = 2 * max_body_bytes + (4 << 20)
        self._fragments = Assembler()

    async def run(self, stream: Stream) -> None:
        try:
            await first_to_end(self.outbox.exchange(stream, self._receive), self._show_life())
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
            sink = _Return(self, start.id)
            if len(data) > self._largest_call:
                self._inference.refuse(Failure(REASON_TOO_LARGE, "the request is too large"), sink)
                continue
            call = self._inference.start(start.request, start.api_key or self._api_key, sink)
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


class _Return:
    """The sink of one call."""

    __slots__ = ("_calls", "_id", "_outbox")

    def __init__(self, multiplex: Multiplex, id: int) -> None:
        self._outbox = multiplex.outbox
        self._calls = multiplex.calls
        self._id = id

    def accepted(self, origin: Origin) -> None:
        self._outbox.accepted(self._id, origin)

    def text(self, text: str, token_id: int) -> None:
        self._outbox.text(self._id, text, token_id)

    def output(self, output: Output) -> None:
        self._outbox.output(self._id, output)

    def end(self, end: End) -> None:
        del self._calls[self._id]
        self._outbox.end(self._id, end)
