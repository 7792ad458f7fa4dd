"""The routes of the Responses API that engines answer."""

from data_plane.apis.relay import RelayWriter
from data_plane.apis.responses.compaction import compaction_of
from data_plane.apis.responses.errors import RelayedResponseWriter
from data_plane.apis.responses.request import read
from data_plane.apis.responses.writer import ResponseWriter
from data_plane.apis.translation.api import (
    CountWriter,
    TranslatedApi,
    Translation,
    counting_request,
    request_of,
)
from data_plane.apis.translation.reading import Fields
from data_plane.codec.jsontext import Object
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse

#: The paths by which a response is reached on the engine that has stored it.
STORED_PATH, CANCEL_PATH = "/v1/responses/{id}", "/v1/responses/{id}/cancel"


class _Chained(TranslatedApi):
    def previous_id(self, body: Object) -> str:
        return str(Fields(body).take("previous_response_id", str) or "")


class Responses(_Chained):
    def stores(self, body: Object) -> bool:
        return body.get("store") is not False

    def translate(self, body: Object, previous: StoredResponse | None) -> Translation:
        asked = read(body, previous)
        request, writer = request_of(asked.chat, asked.session), ResponseWriter(asked)
        if self.stores(body):
            request.response_id = writer.id
        return Translation(request, writer)

    def writer(self, request: Request) -> RelayWriter:
        return RelayedResponseWriter()


class InputTokens(_Chained):
    def translate(self, body: Object, previous: StoredResponse | None) -> Translation:
        request = counting_request(read(body, previous).chat)
        return Translation(request, CountWriter({"object": "response.input_tokens"}))


class Compaction(_Chained):
    def translate(self, body: Object, previous: StoredResponse | None) -> Translation:
        return compaction_of(read(body, previous))
