"""Formats response messages, errors and metadata the way grpc-gateway does."""

from collections.abc import Iterable
from typing import Any

import grpc
from google.protobuf import json_format
from google.protobuf.message import Message
from google.rpc import code_pb2 as code
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status

from data_plane.apis.errors import status_of
from data_plane.contract.failure import Failure
from data_plane.facade.gateway.binding import METADATA_PREFIX
from data_plane.facade.headers import HeaderList
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE

_HTTP_STATUS = {
    code.CANCELLED: 499,
    code.INVALID_ARGUMENT: 400,
    code.DEADLINE_EXCEEDED: 504,
    code.NOT_FOUND: 404,
    code.ALREADY_EXISTS: 409,
    code.PERMISSION_DENIED: 403,
    code.RESOURCE_EXHAUSTED: 429,
    code.FAILED_PRECONDITION: 400,
    code.ABORTED: 409,
    code.OUT_OF_RANGE: 400,
    code.UNIMPLEMENTED: 501,
    code.UNAVAILABLE: 503,
    code.UNAUTHENTICATED: 401,
}


def json_of(message: Message) -> dict[str, Any]:
    """Convert to proto3 JSON, including unset fields as zeros, empty lists or null."""
    value = json_format.MessageToDict(message, always_print_fields_with_no_presence=True)
    _add_nulls(value, message.DESCRIPTOR.fields)
    return value


def error_of(error: Failure | grpc.aio.AioRpcError) -> tuple[int, dict[str, Any]]:
    """Return the HTTP status and `google.rpc.Status` body for a failure or a failed call."""
    if isinstance(error, Failure):
        status = error.status()
        if status_of(error) == 403:
            status.code = code.PERMISSION_DENIED
        elif status_of(error) == 413:
            return 413, json_of(status)
    else:
        plain = Status(code=error.code().value[0], message=error.details() or "")
        status = rpc_status.from_call(error) or plain  # type: ignore[arg-type]
        if Failure.from_status(status).reason == REASON_TOO_LARGE:
            return 413, json_of(status)
    return _HTTP_STATUS.get(status.code, 500), json_of(status)


def headers_of(metadata: grpc.aio.Metadata | None) -> HeaderList:
    """Convert metadata to headers. `x-` keys are also sent unprefixed, as on the OpenAI routes."""
    text = {key: value for key, value in metadata or () if isinstance(value, str)}
    own = {key: value for key, value in text.items() if key.startswith("x-")}
    headers = {METADATA_PREFIX + key: value for key, value in text.items()} | own
    return [(name.encode(), value.encode()) for name, value in headers.items()]


def _add_nulls(value: dict[str, Any], fields: Iterable[Any]) -> None:
    for field in fields:
        inner = field.message_type
        if inner is None:
            continue
        if field.containing_oneof is None:
            value.setdefault(field.json_name, None)
        if inner.full_name.startswith("google.") or inner.GetOptions().map_entry:
            continue
        found = value.get(field.json_name)
        for each in found if isinstance(found, list) else [found]:
            if each is not None:
                _add_nulls(each, inner.fields)
