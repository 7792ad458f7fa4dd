"""The error event of the Responses API, which must continue the stream's sequence numbers."""

import re

from data_plane.apis.api import event_of
from data_plane.apis.errors import openai_error, upstream_error
from data_plane.apis.translation.relayed import RelayedAgentWriter
from data_plane.contract.failure import Failure
from tokenplane.v1.output_pb2 import Output

# Inside a JSON string the quotes would be escaped, so this finds only a key.
_NUMBER = re.compile(rb'[{, ]"sequence_number": ?(\d{1,9})')


def error_event(failure: Failure, sequence_number: int) -> bytes:
    """Build the event. The API has the fields at the top level; `error` makes the SDK raise."""
    error = upstream_error(failure) or openai_error(failure)
    code, message = error.get("code"), str(error.get("message"))
    fields = {"code": code if code is None else str(code), "message": message}
    fields |= {"param": error.get("param")}
    body = {"type": "error", "sequence_number": sequence_number} | fields | {"error": error}
    return event_of(body, b"error")


class RelayedResponseWriter(RelayedAgentWriter):
    def __init__(self) -> None:
        super().__init__()
        self._latest = b""

    def output(self, output: Output) -> bytes:
        if b"sequence_number" in (raw := output.raw):
            self._latest = raw
        return super().output(output)

    def keep_alive(self, silent_seconds: float) -> bytes:
        """Repeat the latest sequence number, since the engine will use the next one.

        OpenAI's SDK rejects any event before `response.created`, so until then an SSE comment is
        sent.
        """
        if not self._latest:
            return super().keep_alive(silent_seconds)
        return event_of({"type": "keepalive", "sequence_number": self._number()}, b"keepalive")

    def failed(self, failure: Failure) -> bytes:
        return super().failed(failure) or error_event(failure, self._number() + 1)

    def _number(self) -> int:
        return max(map(int, _NUMBER.findall(self._latest)), default=-1)
