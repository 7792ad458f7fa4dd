"""OpenAI's audio routes. They are relayed, and their requests and responses need not be JSON."""

from data_plane.apis.api import Headers
from data_plane.apis.multipart import FORM, read_form
from data_plane.apis.relay import Relay
from data_plane.codec.jsontext import split_object
from tokenplane.v1.request_pb2 import RelayRequest, Request

AUDIO_PATHS = "/v1/audio/"


class Speech(Relay):
    def read(self, body: bytes, headers: Headers) -> Request:
        request = super().read(body, headers)
        request.stream |= bytes(split_object(body).get("stream_format", b"")) == b'"sse"'
        return request


class Recording(Relay):
    """A route that accepts an audio file as a multipart form upload."""

    def is_form(self, headers: Headers) -> bool:
        return headers.get(b"content-type", b"").lower().startswith(FORM.encode())

    def read(self, body: bytes, headers: Headers) -> Request:
        if not self.is_form(headers):
            return super().read(body, headers)
        form = read_form(body, content_type := headers[b"content-type"].decode("latin-1"))
        request = Request(stream=(form.text("stream") or "").lower() in ("true", "1"))
        relay = RelayRequest(model=form.text("model"), path=self.path, content_type=content_type)
        request.relay.CopyFrom(relay)
        request.relay.body = body
        return request
