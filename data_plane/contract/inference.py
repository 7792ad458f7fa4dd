"""The interface between whoever makes a request and whoever answers it.

It is made of plain calls, not of tasks and queues, so that a token costs no task switch. No call
may block or raise.
"""

from typing import Protocol

from data_plane.contract.responses import Responses
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End


class Sink(Protocol):
    """Takes an answer: `accepted` once, then `delta` and `output` in any mix, then `end` once.

    A refusal is an `end` alone. A unary request gets its whole answer in one `output`. After the
    request is cancelled, nothing more comes.
    """

    def accepted(self, origin: Origin) -> None: ...

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        """See `deltas.py`. The text may be empty, and the id NO_TOKEN."""

    def output(self, output: Output) -> None: ...

    def end(self, end: End) -> None: ...


class ClientSink(Sink, Protocol):
    """The sink of a whole request."""

    def queued(self, is_queued: bool) -> None:
        """It has begun or ceased to wait for an engine, which may end in a refusal.

        A wait for KV memory does not count: it may take minutes, and never ends in one.
        """


class RequestHandle(Protocol):
    """A running request. Each method may be called at any time, also twice or after the end."""

    def cancel(self) -> None: ...

    def pause(self) -> None:
        """Ask for no more output. What is already under way still arrives."""

    def unpause(self) -> None: ...


class Inference(Protocol):
    """InferenceService as a facade sees it: in the same process, or over gRPC."""

    @property
    def responses(self) -> Responses: ...

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RequestHandle:
        """Begin a request, which the callee now owns. The sink may end before this returns."""

    def refused(self, reason: Reason.ValueType) -> None:
        """Count a request that the facade refused by itself."""

    async def models(self, api_key: str | None = None) -> list[Model]:
        """Those that a key may use, or else all. Raises Failure."""

    async def status(self) -> GetStatusResponse:
        """The replica's status. Raises Failure if no control plane can be reached."""
