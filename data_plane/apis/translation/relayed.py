"""The writer of a Responses or Messages reply that is relayed and not translated."""

import re

from data_plane.apis.relay import RelayWriter
from data_plane.contract.failure import Failure
from data_plane.contract.overflow import is_prompt_too_long
from tokenplane.v1.error_pb2 import HttpReply
from tokenplane.v1.output_pb2 import Output
from tokenplane.v1.step_pb2 import End

_FINAL_EVENT = re.compile(
    rb'^(event: ?|data: ?\{"type": ?")(response\.(completed|incomplete)|message_stop)\b', re.M
)


def has_final_event(events: bytes) -> bool:
    """Whether these relayed events complete an answer of Responses or Messages."""
    return _FINAL_EVENT.search(events) is not None


class RelayedAgentWriter(RelayWriter):
    """Holds the stream's final event until the request has ended.

    Codex disconnects as soon as it reads that event. If the event went out first, the disconnect
    could cancel the request before the engine's token counts had arrived.
    """

    def __init__(self) -> None:
        super().__init__()
        self._held: list[bytes] = []

    def output(self, output: Output) -> bytes:
        raw = output.raw
        if not (self._held or has_final_event(raw)):
            return raw
        self._held.append(raw)
        return b""

    def ending(self, end: End) -> bytes:
        return b"".join(self._held)

    def failed(self, failure: Failure) -> bytes:
        """An answer that is complete is delivered, whatever happened after it."""
        return b"".join(self._held)

    def reworded(self, failure: Failure) -> Failure:
        """Drop the engine's own body from an overflow error, which clients would not recognise."""
        if is_prompt_too_long(failure):
            return Failure(failure.reason, failure.message, failure.param, HttpReply(status=400))
        return super().reworded(failure)
