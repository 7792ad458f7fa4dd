"""OpenAI's Embeddings API."""

import base64
import struct
from collections.abc import Sequence

from data_plane.apis.api import Api, Headers, WholeReply, Writer
from data_plane.apis.relay import RelayWriter, relay_request
from data_plane.apis.verbatim import verbatim_body
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.large_requests import decode_any_size
from data_plane.codec.outputs import output_json, usage_json
from data_plane.codec.requests import request_schema
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End


class Embeddings(Api):
    path = "/v1/embeddings"
    summary = "Embed"

    def example(self, question: str) -> Object:
        return {"input": question}

    def schema(self) -> Object:
        return request_schema("embedding")

    def read(self, body: bytes, headers: Headers) -> Request:
        request = decode_any_size("embedding", body)
        if is_binary(request.embedding.encoding_format):
            return relay_request(self.path, body, headers)
        return request

    def writer(self, request: Request) -> Writer:
        if request.HasField("relay"):
            return RelayWriter()
        return _VectorsWriter(as_base64=request.embedding.encoding_format == "base64")


def is_binary(encoding_format: str) -> bool:
    """Whether this is one of vLLM's non-JSON formats. Such a request is relayed."""
    return encoding_format in ("bytes", "bytes_only")


class _VectorsWriter(Writer):
    def __init__(self, as_base64: bool) -> None:
        self._as_base64 = as_base64

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        output = outputs[-1] if outputs else Output()
        if output.verbatim:
            return WholeReply(verbatim_body("embedding", output, origin.model))
        value = output_json("embedding", output, streamed=False)
        data = [self._vector(*each) for each in enumerate(value.pop("data", ()))]
        if "usage" not in value and end.HasField("usage"):
            value["usage"] = usage_json(end.usage)
        return WholeReply(dump({"object": "list", "data": data, "model": origin.model} | value))

    def _vector(self, index: int, value: Object) -> Object:
        if self._as_base64 and type(vector := value.get("embedding")) is list:
            value["embedding"] = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        return {"object": "embedding", "index": index} | value
