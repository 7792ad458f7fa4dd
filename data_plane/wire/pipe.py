"""The link between `serve` and one of its own sidecars, which passes objects instead of bytes.

Its two outboxes replace those of a gRPC link, and skip their encoding, batching and fragmentation.
Everything queued in one event loop iteration is delivered, in order, in the next. So neither end is
re-entered while it sends, and each runs its code for many requests in a row, on warm CPU caches.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol

from data_plane.runtime.race import first_to_end
from data_plane.wire.request_outbox import Frame, RequestOutbox
from data_plane.wire.steps import AttemptSink, StepOutbox
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Start
from tokenplane.v1.inference_pb2 import Call, MultiplexResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End


class ControlPlaneEnd(Protocol):
    outbox: RequestOutbox

    @property
    def attempts(self) -> Mapping[int, AttemptSink]: ...

    def receive(self, frame: AttachRequest, /) -> None: ...


class Pipe:
    """`attach` opens the control plane's end with the engine's hello, or raises Failure."""

    def __init__(self, attach: Callable[[AttachRequest], ControlPlaneEnd]) -> None:
        self._attach = attach
        self._error: Exception | None = None
        #: The engine's outbox.
        self.steps = _Steps(self._fail)

    async def exchange(self, receive: Callable[[AttachResponse | Start], None]) -> None:
        """Attach, and pass messages both ways until either end closes its outbox."""
        steps, requests = self.steps, _Requests(self._fail)
        peer = self._attach(steps.mailbox.messages.pop(0))
        for frame in peer.outbox.frames():
            requests.control(AttachResponse.FromString(frame))
        peer.outbox = requests
        requests.mailbox.receive, steps.mailbox.receive = receive, partial(_dispatch, peer)
        try:
            await first_to_end(steps.closed.wait(), requests.closed.wait())
        finally:
            requests.mailbox.receive = steps.mailbox.receive = None
        if self._error:
            raise self._error

    def _fail(self, error: Exception) -> None:
        """End the link with a receiver's exception, which must not reach the sender."""
        self._error = error
        self.steps.close()


# Connects an engine to the control plane in its own process.
PipeOpener = Callable[[], AbstractAsyncContextManager[Pipe]]


class _Mailbox:
    def __init__(self, fail: Callable[[Exception], None]) -> None:
        self.messages: list[Any] = []
        self.receive: Callable[[Any], None] | None = None
        self._fail, self._call_soon = fail, asyncio.get_running_loop().call_soon

    def put(self, message: object) -> None:
        if not self.messages:
            self._call_soon(self.deliver)
        self.messages.append(message)

    def deliver(self) -> None:
        messages, self.messages = self.messages, []
        try:
            for message in messages:
                if self.receive is not None:
                    self.receive(message)
        except Exception as error:
            self._fail(error)


class _Requests(RequestOutbox):
    def __init__(self, fail: Callable[[Exception], None]) -> None:
        super().__init__(AttachResponse)
        self.mailbox = _Mailbox(fail)

    def start(self, start: Start | Call, request: Request) -> None:
        start.request.CopyFrom(request)  # Both ends go on to modify their request.
        self.mailbox.put(start)

    def control(self, frame: Frame) -> None:
        self.mailbox.put(frame)

    def cancel(self, id: int) -> None:
        self.control(AttachResponse(cancels=[id]))

    def pause(self, id: int, paused: bool) -> None:
        self.control(AttachResponse(pauses=[id]) if paused else AttachResponse(unpauses=[id]))


class _Steps(StepOutbox):
    def __init__(self, fail: Callable[[Exception], None]) -> None:
        super().__init__(AttachRequest)
        self.mailbox = _Mailbox(fail)

    def control(self, frame: AttachRequest | MultiplexResponse) -> None:
        self.mailbox.put(frame)

    def after_steps(self, frame: AttachRequest) -> None:
        self.mailbox.put(frame)

    def delta(self, id: int, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self.mailbox.put((id, "delta", (text, token_id, kind, timestamp)))

    def accepted(self, id: int, origin: Origin) -> None:
        self.mailbox.put((id, "accepted", (origin,)))

    def output(self, id: int, output: Output) -> None:
        self.mailbox.put((id, "output", (output,)))

    def end(self, id: int, end: End) -> None:
        self.mailbox.put((id, "end", (end,)))

    def reserved(self, id: int) -> None:
        self.mailbox.put((id, "reserved", ()))

    def counted(self, id: int, prompt_tokens: int) -> None:
        self.mailbox.put((id, "counted", (prompt_tokens,)))


def _dispatch(peer: ControlPlaneEnd, message: AttachRequest | tuple[int, str, Any]) -> None:
    """Deliver a frame, or a call of an attempt's sink: its id, the method and the arguments."""
    if not isinstance(message, tuple):
        peer.receive(message)
    elif (sink := peer.attempts.get(message[0])) is not None:
        getattr(sink, message[1])(*message[2])
