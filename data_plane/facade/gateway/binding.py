"""Converts an HTTP request into a gRPC message and metadata, following the RPC's HTTP rule."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
from google.api import annotations_pb2
from google.protobuf import json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message
from starlette.datastructures import Headers, QueryParams
from starlette.types import Scope

from data_plane.codec.limits import check_lists
from data_plane.contract.failure import Failure
from data_plane.contract.steering import STEERING

METADATA_PREFIX = "grpc-metadata-"
_FORWARDED = frozenset(("authorization", "x-api-key", "x-request-id", "x-scope", *STEERING))
# The parser's errors quote the invalid value, which may be as long as the body.
_MAX_ERROR_LENGTH = 400
_TIMEOUT_UNITS = {"H": 3600.0, "M": 60.0, "S": 1.0, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_DURATION_UNITS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3, "ns": 1e-9} | dict.fromkeys(
    ("us", "\u00b5s", "\u03bcs"), 1e-6
)
_DURATION_PART = r"([0-9]{1,12}(?:\.[0-9]*)?|\.[0-9]+)(h|ms|m|s|ns|[u\u00b5\u03bc]s)"
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_FORM = b"application/x-www-form-urlencoded"


@dataclass(frozen=True, slots=True)
class Binding:
    """An RPC and the route from its `google.api.http` option."""

    method: MethodDescriptor
    verb: str
    template: str
    has_body: bool

    @property
    def path_fields(self) -> list[str]:
        return re.findall(r"\{(\w+)\}", self.template)

    @property
    def query_fields(self) -> list[FieldDescriptor]:
        if self.has_body:
            return []
        return [each for each in self.method.input_type.fields if each.name not in self.path_fields]

    def message(self, path: Mapping[str, str], query: QueryParams, body: bytes) -> Message:
        """Build the RPC's request message. Raises Failure if the HTTP request does not match it."""
        fields = _json_object(body) if self.has_body and body.strip() else {}
        check_lists(fields)
        for field in self.query_fields:
            values = [
                text for name in {field.name, field.json_name} for text in query.getlist(name)
            ]
            if len(values) > 1:
                raise Failure.invalid(f"{field.json_name} is given more than once", field.json_name)
            if values:
                fields[field.name] = _query_value(field, values[0])
        message = message_factory.GetMessageClass(self.method.input_type)()
        try:
            # Unlike grpc-gateway, reject unknown fields: a misspelled `name` would mean all
            # engines.
            json_format.ParseDict(fields, message)
            json_format.ParseDict(dict(path), message)
        except (json_format.ParseError, OverflowError, TypeError) as problem:
            raise Failure.invalid(" ".join(str(problem)[:_MAX_ERROR_LENGTH].split())) from None
        return message


def bindings(service: ServiceDescriptor) -> Iterator[Binding]:
    for method in service.methods:
        rule = method.GetOptions().Extensions[annotations_pb2.http]
        if verb := rule.WhichOneof("pattern"):
            yield Binding(method, verb.upper(), getattr(rule, verb), rule.body == "*")


def override_method(scope: Scope) -> None:
    """Apply X-HTTP-Method-Override. As in grpc-gateway, only on a form POST (as from curl -d)."""
    headers = dict(scope["headers"])
    method = headers.get(b"x-http-method-override")
    if method and scope["method"] == "POST" and headers.get(b"content-type") == _FORM:
        scope["method"] = method.decode("latin-1").upper()


def metadata_of(headers: Headers, forwarded: frozenset[str]) -> list[tuple[str, str]]:
    """Convert headers to metadata. As in grpc-gateway, values that gRPC rejects are skipped."""
    metadata = []
    for header, value in headers.items():
        key = header.removeprefix(METADATA_PREFIX)
        if key == header and key not in _FORWARDED and key not in forwarded:
            continue
        if key.startswith("grpc-") or key.endswith("-bin"):
            raise Failure.invalid(f"the header {header} does not name text metadata")
        if re.fullmatch(r"[a-z0-9._-]+", key) and value.isascii() and value.isprintable():
            metadata.append((key, value))
    return metadata


def timeout_of(headers: Headers) -> float | None:
    if "grpc-timeout" not in headers:
        return None
    written = re.fullmatch(r"([0-9]{1,8})([HMSmun])", headers["grpc-timeout"])
    if written is None:
        raise Failure.invalid("Grpc-Timeout must be a number and a unit, such as 30S or 500m")
    return int(written[1]) * _TIMEOUT_UNITS[written[2]] or None


def _json_object(body: bytes) -> dict[str, Any]:
    try:
        return msgspec.json.decode(body, type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as problem:
        raise Failure.invalid(f"the body must be a JSON object: {problem}") from None


def _query_value(field: FieldDescriptor, text: str) -> str | bool:
    """Convert what proto3 JSON does not accept as text: a boolean, or a duration such as 1m30s."""
    if field.type == FieldDescriptor.TYPE_BOOL:
        return _BOOLEANS.get(text.lower(), text)
    is_duration = field.message_type is not None and field.message_type.name == "Duration"
    if is_duration and re.fullmatch(rf"0|({_DURATION_PART}){{1,8}}", text):
        parts = re.findall(_DURATION_PART, text)
        return f"{sum(float(count) * _DURATION_UNITS[unit] for count, unit in parts):.9f}s"
    return text
