"""OpenAI's Responses API, which is relayed."""

from data_plane.apis.api import event_of
from data_plane.apis.relay import Relay
from data_plane.codec.jsontext import Object


class Responses(Relay):
    def frame_error(self, body: Object) -> bytes:
        # This API's fields stand at the top. `error` stays, since it makes OpenAI's SDK raise.
        fields = {key: body["error"].get(key) for key in ("code", "message", "param")}
        return event_of({"type": "error"} | fields | body, b"error")
