"""The link between `serve` and one of its own sidecars, which passes objects instead of bytes.

Its two outboxes replace those of a gRPC link, and skip their encoding, batching and fragmentation.
An answer goes straight to its attempt's sink, so a token reaches the client's connection from the
callback of the engine's socket. Everything else is delivered, in order, in the event loop's next
iteration, so that the control plane is never re-entered while it sends.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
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
        requests.mailbox.receive, steps.mailbox.receive = receive, peer.receive
        steps.sinks = peer.attempts
        try:
            await first_to_end(steps.closed.wait(), requests.closed.wait())
        finally:
            requests.mailbox.receive = steps.mailbox.receive = None
            steps.sinks = {}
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
        self.mailbox, self._fail = _Mailbox(fail), fail
        self.sinks: Mapping[int, AttemptSink] = {}

    def control(self, frame: AttachRequest | MultiplexResponse) -> None:
        self.mailbox.put(frame)

    def after_steps(self, frame: AttachRequest) -> None:
        self.mailbox.put(frame)

    def delta(self, id: int, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if (sink := self.sinks.get(id)) is not None:
            try:
                sink.delta(text, token_id, kind, timestamp)
            except Exception as error:
                self._fail(error)

    def accepted(self, id: int, origin: Origin) -> None:
        self._call(id, "accepted", origin)

    def output(self, id: int, output: Output) -> None:
        self._call(id, "output", output)

    def end(self, id: int, end: End) -> None:
        self._call(id, "end", end)

    def reserved(self, id: int) -> None:
        self._call(id, "reserved")

    def counted(self, id: int, prompt_tokens: int) -> None:
        self._call(id, "counted", prompt_tokens)

    def _call(self, id: int, method: str, *arguments: object) -> None:
        if self.mailbox.messages:  # A heartbeat may explain the event, and must arrive first.
            self.mailbox.deliver()
        if (sink := self.sinks.get(id)) is not None:
            try:
                getattr(sink, method)(*arguments)
            except Exception as error:
                self._fail(error)
