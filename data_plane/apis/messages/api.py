"""The routes of Anthropic's Messages API."""

from data_plane.access.encryption import Cipher
from data_plane.apis.api import Errors, Headers, event_of
from data_plane.apis.errors import HttpError, status_of, type_of
from data_plane.apis.messages.request import read
from data_plane.apis.messages.writer import MessageWriter
from data_plane.apis.relay import RelayWriter
from data_plane.apis.translation.api import (
    CountWriter,
    TranslatedApi,
    Translation,
    counting_request,
    request_of,
)
from data_plane.apis.translation.relayed import RelayedAgentWriter
from data_plane.codec.checkpoints import Checkpoint, Layout
from data_plane.codec.jsontext import Object
from data_plane.codec.prompts import BILLING_BLOCK
from data_plane.contract.failure import Failure
from data_plane.contract.overflow import is_prompt_too_long, sizes_in
from tokenplane.v1.error_pb2 import REASON_UNKNOWN_MODEL
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.response_pb2 import StoredResponse

_TYPE_OF = {404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}
_LEADING_BILLING_BLOCK = rb'\[\{"type":"text","text":"%b[^"\\]*"' % BILLING_BLOCK.encode()


class Messages(TranslatedApi):
    id_headers = (b"x-request-id", b"request-id")
    layout = Layout("messages", "tools", "system", ignored=_LEADING_BILLING_BLOCK)

    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        parsed = read(body, cipher, checkpoint)
        request = request_of(parsed.chat, parsed.session, parsed.ignored)
        if parsed.is_eager:
            request.hold_tool_calls = False
        return Translation(request, MessageWriter(parsed))

    def writer(self, request: Request) -> RelayWriter:
        return RelayedAgentWriter()

    def errors_for(self, headers: Headers) -> Errors:
        return _ClaudeCodeErrors(self) if b"x-claude-code-session-id" in headers else self

    def error_body(self, failure: Failure) -> Object:
        status = status_of(failure)
        kind = _TYPE_OF.get(status, type_of(status) if status < 500 else "api_error")
        return {"type": "error", "error": {"type": kind, "message": _message_of(failure)}}

    def frame_error(self, body: Object) -> bytes:
        return event_of(body, b"error")


class MessageTokens(Messages):
    def translate(
        self, body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
    ) -> Translation:
        parsed = read(body, cipher, checkpoint)
        return Translation(counting_request(parsed.chat, parsed.ignored), CountWriter({}))


class _ClaudeCodeErrors(Errors):
    def __init__(self, api: Messages) -> None:
        self._api = api

    def error_reply(self, failure: Failure) -> HttpError:
        """Claude Code shows the message of a 400, but replaces that of a 404 with its own."""
        if failure.reason == REASON_UNKNOWN_MODEL:
            failure = Failure.invalid(failure.message, failure.param)
        return self._api.error_reply(failure)

    def error_event(self, failure: Failure) -> bytes:
        return self._api.error_event(failure)


def _message_of(failure: Failure) -> str:
    """Return the message in Anthropic's wording for a context overflow.

    Claude Code compacts when it sees these words, and reads from the numbers how much to remove.
    """
    if not is_prompt_too_long(failure):
        return failure.message
    prompt, context = sizes_in(failure.message)
    if 0 < context < prompt and "at least" not in failure.message:
        return f"prompt is too long: {prompt} tokens > {context} maximum"
    return f"prompt is too long: {failure.message}"
