"""The Responses API routes that are served by an engine."""

from collections.abc import Sequence

from data_plane.access.encryption import Cipher
from data_plane.apis.relay import RelayWriter
from data_plane.apis.responses import references
from data_plane.apis.responses.compaction import (
    CompactionWriter,
    TriggeredWriter,
    has_trigger,
    summary_request,
)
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
from data_plane.codec.checkpoints import Checkpoint, Layout
from data_plane.codec.jsontext import Object
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse

#: The paths of a response that an engine has stored.
STORED_PATH, CANCEL_PATH = "/v1/responses/{id}", "/v1/responses/{id}/cancel"


class _Chained(TranslatedApi):
    layout = Layout("input", "tools", "previous_response_id")

    def previous_id(self, body: Object) -> str:
        return str(Fields(body).take("previous_response_id", str) or "")

    def referenced_ids(self, body: Object) -> list[str]:
        return references.referenced_ids(body)

    def resolve(self, body: Object, responses: Sequence[bytes]) -> Object:
        return references.resolve(body, responses)


class Responses(_Chained):
    def stores(self, body: Object) -> bool:
        return body.get("store") is not False

    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        if is_summary := has_trigger(body):
            parsed = summary_request(body, previous, cipher, checkpoint)
            writer: ResponseWriter = TriggeredWriter(parsed)
        else:
            writer = ResponseWriter(parsed := read(body, previous, cipher, checkpoint))
        request = request_of(parsed.chat, parsed.session, parsed.ignored)
        if self.stores(body):
            request.response_id = writer.id
        return Translation(request, writer, is_summary)

    def writer(self, request: Request) -> RelayWriter:
        return RelayedResponseWriter()


class InputTokens(_Chained):
    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        parsed = read(body, previous, cipher, checkpoint)
        request = counting_request(parsed.chat, parsed.ignored)
        return Translation(request, CountWriter({"object": "response.input_tokens"}))


class Compaction(_Chained):
    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        parsed = summary_request(
            body | {"stream": None, "store": False}, previous, cipher, checkpoint
        )
        request = request_of(parsed.chat, parsed.session, parsed.ignored)
        return Translation(request, CompactionWriter(parsed), is_summary=True)
