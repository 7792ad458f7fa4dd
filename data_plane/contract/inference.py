"""The interface between the sender of a request and the component that answers it.

It uses synchronous callbacks rather than tasks and queues, so that a token costs no task switch. No
callback may block or raise.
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
    """Receives an answer: `accepted` once, any number of `delta` and `output`, then `end` once.

    A rejected request gets only `end`. A unary request gets its whole answer in one `output`. There
    are no calls after the request is cancelled.
    """

    def accepted(self, origin: Origin) -> None: ...

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        """Receive one delta (see `deltas.py`). `text` may be empty and `token_id` NO_TOKEN."""

    def output(self, output: Output) -> None: ...

    def end(self, end: End) -> None: ...


class ClientSink(Sink, Protocol):
    """The sink of a whole request, as opposed to one of its attempts."""

    def queued(self, is_queued: bool) -> None:
        """The request started or stopped waiting for an engine. The wait may end in a rejection.

        Waiting for KV memory is not reported: it can take minutes, and never ends in a rejection.
        """


class RequestHandle(Protocol):
    """Controls a running request. Any method may be called repeatedly, even after the end."""

    def cancel(self) -> None: ...

    def pause(self) -> None:
        """Apply backpressure. Output that is already in flight still arrives."""

    def unpause(self) -> None: ...


class Inference(Protocol):
    """The facade's view of InferenceService, either in-process or over gRPC."""

    @property
    def responses(self) -> Responses: ...

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RequestHandle:
        """Start a request and take ownership of it. The sink may end before this returns."""

    def refused(self, reason: Reason.ValueType) -> None:
        """Count a request that the facade itself rejected."""

    async def models(self, api_key: str | None = None) -> list[Model]:
        """Return the models that `api_key` may use, or all if it is None. Raises Failure."""

    async def status(self) -> GetStatusResponse:
        """Return a replica's status. Raises Failure if no control plane is reachable."""
