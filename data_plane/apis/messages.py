"""Anthropic's Messages API, which is relayed."""

from data_plane.apis.api import event_of
from data_plane.apis.errors import status_of, type_of
from data_plane.apis.relay import Relay
from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure

_TYPE_OF = {404: "not_found_error", 413: "request_too_large"}


class Messages(Relay):
    def error_body(self, failure: Failure) -> Object:
        status = status_of(failure)
        kind = _TYPE_OF.get(status, type_of(status) if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": failure.message}}

    def frame_error(self, body: Object) -> bytes:
        return event_of(body, b"error")
