"""The splice: where the text that a client has meets that of the engine that continues it.

The new engine reads the answer so far as part of its prompt, and looks for stop strings only in
what it writes itself. A stop string that begins before the splice and ends after it would pass.
So the splice keeps the end of the client's text, as long as the longest stop string, with
whatever the first engine had generated and held back. While the new text could still complete a
stop string that begins in there, it is held. Then either the stop string is complete, and the
choice ends before it, or it cannot come any more, and the splice closes. From there on the new
engine's chunks pass untouched.
"""

from collections.abc import Sequence
from typing import Protocol

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME


def cannot_resume(why: str) -> Failure:
    return Failure(REASON_CANNOT_RESUME, f"the answer was cut off and cannot be continued: {why}")


def text_place(choice: Object) -> tuple[Object, str]:
    """The object and key under which a chunk's choice has its text."""
    return (choice["delta"], "content") if "delta" in choice else (choice, "text")


class Follower(Protocol):
    """Amends and checks the chunks of a continuation."""

    def watches(self, is_text: bool) -> bool:
        """Whether further chunks of this kind must be parsed, and not passed on by a template."""

    async def follow(self, choice: Object, ids: list[int]) -> None:
        """Take a chunk's choice with its token ids. Raises Failure if it is wrong."""


class Splice:
    def __init__(self, delivered: str, held: str, stops: Sequence[str], keep_stop: bool) -> None:
        #: Tokens generated before the break.
        self.tokens = 0
        #: Those of them that the engine counts as reasoning, and where its usage has that count.
        self.reasoning_tokens = 0
        self.reasoning_count_places: Sequence[str] = ()
        self.is_in_reasoning = False
        #: `audit` checks each chunk against its token ids, and `follower` then amends it.
        self.follower: Follower | None = None
        self.audit: Follower | None = None
        #: Text that the engine's parser puts before every stream, and that the client already has.
        self.repeated_prefix = ""
        #: Markers that the sidecar added to the answer in the new prompt.
        self.inserted_ids: list[int] = []
        #: Whether the new token ids follow on from those that the client has.
        self.exact = False
        #: Those and the prompt's tokens, for an answer that ends without the engine's usage.
        self.context_tokens = 0
        #: The digest of the ids that the engine should make of the new prompt. 0 if unknown.
        self.prompt_digest = 0
        #: The finish reason, if the choice has ended without the engine saying so.
        self.finish = ""
        self.delivered, self.held = delivered, held
        #: All of the choice's ids, while the new engine's first text is still to be checked.
        self.unchecked: list[int] | None = None
        #: Once a stop string is complete: that string, and all of the choice's text with it.
        self.stop = self.written = ""
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        reach = max(map(len, self._stops), default=0)
        tail = delivered[-reach:] if reach else ""
        self._text = tail + held
        self._sent = self._tail = len(tail)
        self._break = len(self._text)
        #: Whether text must still go through `pass_on`.
        self.open = bool(self._text)

    def watches(self, is_text: bool) -> bool:
        """Whether further chunks of this kind must be parsed, and not passed on by a template."""
        followers = filter(None, (self.follower, self.audit))
        return (
            self.open
            or bool(self.repeated_prefix)
            or any(each.watches(is_text) for each in followers)
        )

    def pass_on(self, text: str, last: bool) -> str:
        """The text that may go to the client now. Sets `finish` if a stop string is complete."""
        self._text = whole = self._text + text
        end = len(whole)
        self.open = False
        for start in range(self._break):
            for stop in self._stops:
                if start + len(stop) > self._break and whole.startswith(stop, start):
                    self.finish, self.stop, self.open = "stop", stop, False
                    self.written = self.delivered + whole[self._tail : start + len(stop)]
                    return whole[self._sent : start + len(stop) if self._keep_stop else start]
                if not (last or self.open) and stop.startswith(whole[start:]):
                    self.open, end = True, start
        ready, self._sent = whole[self._sent : end], max(end, self._sent)
        return ready
