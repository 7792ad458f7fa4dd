"""Translates between an engine's response ids and the signed ids that clients with API keys see."""

import re
from collections.abc import Callable

import msgspec

from data_plane.codec.jsontext import dump
from data_plane.contract.failure import Failure
from data_plane.contract.response_ids import engine_id_of, sign_id
from data_plane.sdk.attempt import Attempt

RESPONSES_PATH = "/v1/responses"
# Quotes inside a JSON string are escaped, so this cannot match within a prompt or an answer.
_ID_FIELD = re.compile(rb'((?<!\\)"(?:id|response_id|previous_response_id)"\s*:\s*)("[^"]{1,256}")')


class _HasId(msgspec.Struct):
    id: str = ""


class _ResponseReply(_HasId):
    """A unary reply has the id at its top level, and an event has it in `response`."""

    response: _HasId | None = None


class ResponseIds:
    """The ids of one relayed call. Without an `id_key` they pass unchanged."""

    def __init__(self, attempt: Attempt, on_stored: Callable[[str, str], None]) -> None:
        """`on_stored` gets the id and owner of each response that the engine may store."""
        relayed = attempt.request.relay
        self._attempt, self._on_stored, self._key = attempt, on_stored, relayed.id_key
        self._public_ids = {dump(engine_id_of(relayed.state_key)): dump(relayed.state_key)}

    @property
    def are_signed(self) -> bool:
        return bool(self._key)

    def note_created(self, data: bytes) -> bool:
        """Record the new response's id from a reply or an event. Return whether it had one."""
        if not (id := _response_id(data)):
            return False
        public = sign_id(id, self._attempt.model, self._key) if self._key else id
        self._public_ids[dump(id)] = dump(public)
        self._on_stored(public, self._attempt.start.caller)
        return True

    def note_fetched(self, data: bytes) -> None:
        """Sign `previous_response_id` too. A response has the same owner as its predecessor."""
        try:
            previous = msgspec.json.decode(data, type=_HasPreviousId).previous_response_id
        except (msgspec.DecodeError, RecursionError):
            return
        if previous and self._key:
            self._public_ids[dump(previous)] = dump(
                sign_id(previous, self._attempt.model, self._key)
            )

    def make_public(self, data: bytes) -> bytes:
        public = self._public_ids
        return _ID_FIELD.sub(lambda found: found[1] + public.get(found[2], found[2]), data)


class _HasPreviousId(msgspec.Struct):
    previous_response_id: str | None = None


def rewrite_request_ids(fields: dict[str, msgspec.Raw], attempt: Attempt) -> bool:
    """Put the engine's id into a request's body. Return whether the body must be written again.

    The control plane has checked only `state_key`, and a gRPC client can send any body beside it.
    """
    relayed = attempt.request.relay
    previous = msgspec.json.decode(fields.get("previous_response_id", b"null")) or ""
    if relayed.id_key and previous != relayed.state_key:
        raise Failure.invalid("previous_response_id differs from state_key", "previous_response_id")
    if relayed.id_key and relayed.path == RESPONSES_PATH:
        # vLLM and SGLang use it as the response's id, so it could name another team's response.
        fields.pop("request_id", None)
    if is_signed := (engine_id := engine_id_of(relayed.state_key)) != relayed.state_key:
        fields["previous_response_id"] = msgspec.Raw(dump(engine_id))
    # Writing the body again also removes duplicate keys, which an engine might read differently.
    return is_signed or bool(relayed.id_key and relayed.path.startswith(RESPONSES_PATH))


def _response_id(data: bytes) -> str:
    try:
        reply = msgspec.json.decode(data, type=_ResponseReply)
    except (msgspec.DecodeError, RecursionError):
        return ""
    return (reply.response or reply).id
