"""The `Failure` exception, and its encoding as a google.rpc.Status and as a gRPC call error."""

import math
from typing import Any, NoReturn, Self

import grpc
from google.protobuf.message import DecodeError
from google.rpc.status_pb2 import Status
from grpc import StatusCode

from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.error_pb2 import ErrorDetail, HttpReply, Reason
from tokenplane.v1.limits_pb2 import RateLimits
from tokenplane.v1.step_pb2 import End

_CODE_OF = {
    error.REASON_INVALID_REQUEST: StatusCode.INVALID_ARGUMENT,
    error.REASON_CONTEXT_EXCEEDED: StatusCode.INVALID_ARGUMENT,
    error.REASON_TOO_LARGE: StatusCode.INVALID_ARGUMENT,
    error.REASON_UNKNOWN_MODEL: StatusCode.NOT_FOUND,
    error.REASON_NOT_FOUND: StatusCode.NOT_FOUND,
    error.REASON_UNAUTHENTICATED: StatusCode.UNAUTHENTICATED,
    error.REASON_OVER_LIMIT: StatusCode.RESOURCE_EXHAUSTED,
    error.REASON_BUSY: StatusCode.RESOURCE_EXHAUSTED,
    error.REASON_ENGINE_FAILED: StatusCode.INTERNAL,
    error.REASON_ENGINE_LOST: StatusCode.UNAVAILABLE,
    error.REASON_UNAVAILABLE: StatusCode.UNAVAILABLE,
    error.REASON_TIMEOUT: StatusCode.DEADLINE_EXCEEDED,
    error.REASON_CANNOT_RESUME: StatusCode.ABORTED,
    error.REASON_CANCELLED: StatusCode.CANCELLED,
    error.REASON_UNSUPPORTED: StatusCode.UNIMPLEMENTED,
    error.REASON_SHUTTING_DOWN: StatusCode.UNAVAILABLE,
    error.REASON_INTERNAL: StatusCode.INTERNAL,
    error.REASON_POISON: StatusCode.INVALID_ARGUMENT,
    error.REASON_PREEMPTED: StatusCode.UNAVAILABLE,
}
# Fallback for a status that has no ErrorDetail.
_REASON_OF = {
    StatusCode.INVALID_ARGUMENT.value[0]: error.REASON_INVALID_REQUEST,
    StatusCode.OUT_OF_RANGE.value[0]: error.REASON_INVALID_REQUEST,
    StatusCode.UNIMPLEMENTED.value[0]: error.REASON_UNSUPPORTED,
    StatusCode.RESOURCE_EXHAUSTED.value[0]: error.REASON_BUSY,
}
_REASON_OF_CALL = {
    StatusCode.UNAUTHENTICATED: error.REASON_UNAUTHENTICATED,
    StatusCode.DEADLINE_EXCEEDED: error.REASON_TIMEOUT,
    StatusCode.UNAVAILABLE: error.REASON_UNAVAILABLE,
}
_STATUS_TRAILER = "grpc-status-details-bin"
# Peers reject trailers over 8 KiB, and the message is sent twice, once percent-encoded.
_TRAILER_MESSAGE_BYTES = 1000
_TRAILER_BODY_BYTES = 2000
_YEAR = 365 * 86_400


class StartupError(Exception):
    """A process cannot start or continue. The message is one line that says how to fix that."""


class Failure(Exception):
    """The error of a failed request or command."""

    def __init__(
        self,
        reason: Reason.ValueType,
        message: str,
        param: str = "",
        http: HttpReply | None = None,
        retry_after: float = 0.0,
        limits: RateLimits | None = None,
    ) -> None:
        super().__init__(message)
        self.reason = reason
        # Messages may quote user input, and protobuf rejects lone surrogates.
        self.message = message.encode(errors="replace").decode()
        self.param = param.encode(errors="replace").decode()
        self.http = http
        # Seconds to wait before retrying, or 0 if unknown.
        self.retry_after = retry_after
        # Set if the caller exceeded one of its own rate limits.
        self.limits = limits

    @classmethod
    def invalid(cls, message: str, param: str = "") -> Self:
        """Create a client error, which maps to HTTP 400 and is never retried."""
        return cls(error.REASON_INVALID_REQUEST, message, param)

    @classmethod
    def from_status(cls, status: Status) -> Self:
        detail = ErrorDetail()
        try:
            any(packed.Unpack(detail) for packed in status.details)
        except DecodeError:
            detail.Clear()
        reason = detail.reason
        if reason not in _CODE_OF:
            reason = _REASON_OF.get(status.code, error.REASON_ENGINE_FAILED)
        http = detail.http if detail.HasField("http") else None
        retry_after = max(detail.retry_after.ToNanoseconds() / 1e9, 0)
        limits = detail.limits if detail.HasField("limits") else None
        return cls(reason, status.message, detail.param, http, retry_after, limits)

    @classmethod
    def from_call(cls, failed: grpc.aio.AioRpcError) -> Self:
        packed = (failed.trailing_metadata() or grpc.aio.Metadata()).get(_STATUS_TRAILER)
        if isinstance(packed, bytes):
            return cls.from_status(Status.FromString(packed))
        reason = _REASON_OF_CALL.get(failed.code(), error.REASON_INTERNAL)
        return cls(reason, failed.details() or failed.code().name)

    @property
    def code(self) -> StatusCode:
        return _CODE_OF[self.reason]

    @property
    def label(self) -> str:
        """The reason as a label for metrics and logs, such as "engine_lost"."""
        return Reason.Name(self.reason).removeprefix("REASON_").lower()

    def status(self) -> Status:
        status = Status(code=self.code.value[0], message=self.message)
        detail = ErrorDetail(
            reason=self.reason, param=self.param, http=self.http, limits=self.limits
        )
        if self.retry_after > 0:
            detail.retry_after.FromMilliseconds(math.ceil(min(self.retry_after, _YEAR) * 1000))
        status.details.add().Pack(detail)
        return status

    def end(self) -> End:
        return End(error=self.status())

    async def abort(self, context: grpc.aio.ServicerContext[Any, Any]) -> NoReturn:
        """Abort a gRPC call with this error, truncated to fit in a trailer."""
        message = self.message.encode()[:_TRAILER_MESSAGE_BYTES].decode(errors="ignore")
        http = self.http
        if http is not None and len(http.body) > _TRAILER_BODY_BYTES:
            http = HttpReply(status=http.status)
        truncated = Failure(
            self.reason, message, self.param[:200], http, self.retry_after, self.limits
        )
        status = truncated.status()
        await context.abort(self.code, message, ((_STATUS_TRAILER, status.SerializeToString()),))


def failure_of(end: End) -> Failure | None:
    return Failure.from_status(end.error) if end.HasField("error") and end.error.code else None
