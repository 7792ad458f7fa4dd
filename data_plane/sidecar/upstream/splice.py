"""The splice: the point where the text that a client already has joins its continuation.

The new engine gets the answer so far as part of its prompt, and looks for stop strings only in its
own output. It would therefore miss a stop string that spans the splice. So `Splice` keeps the end
of the client's text (as long as the longest stop string), plus any text that the first engine
generated but held back. New text is buffered while it could still complete a stop string that
begins there. If it does, the choice ends before the stop string. Otherwise the splice closes, and
the new engine's chunks pass through unchanged.

`Splice` also holds the rest of a continuation's state, which `resume/rewrite.py` fills in.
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
    """Checks the chunks of a continuation, and may modify them."""

    def watches(self, is_text: bool) -> bool:
        """Whether further chunks of this kind must be parsed, instead of taking the fast path."""

    async def follow(self, choice: Object, ids: list[int]) -> None:
        """Process a chunk's choice and its token ids. Raises Failure if it is wrong."""


class Splice:
    def __init__(self, delivered: str, held: str, stops: Sequence[str], keep_stop: bool) -> None:
        #: The number of tokens generated before the interruption.
        self.tokens = 0
        #: How many of those are reasoning tokens, and where the engine's usage reports that count.
        self.reasoning_tokens = 0
        self.reasoning_count_places: Sequence[str] = ()
        self.is_in_reasoning = False
        #: `audit` checks each chunk against its token ids, and `follower` then amends it.
        self.follower: Follower | None = None
        self.audit: Follower | None = None
        #: Text that the engine's parser prepends to every stream, and that the client already has.
        self.repeated_prefix = ""
        #: Markers that the sidecar added to the answer in the new prompt.
        self.inserted_ids: list[int] = []
        #: Whether the new token ids directly continue those that the client has.
        self.exact = False
        #: Prompt tokens plus `tokens`, for an answer that ends without usage from the engine.
        self.context_tokens = 0
        #: The expected digest of the new prompt's token ids. 0 if it is unknown.
        self.prompt_digest = 0
        #: The finish reason, if the sidecar ended the choice instead of the engine.
        self.finish = ""
        self.delivered, self.held = delivered, held
        #: All token ids of the choice, until the new engine's first text has been checked.
        self.unchecked: list[int] | None = None
        #: Set when a stop string matches: that string, and the choice's whole text including it.
        self.stop = self.written = ""
        self._stops = [stop for stop in stops if stop]
        self._keep_stop = keep_stop
        longest = max(map(len, self._stops), default=0)
        tail = delivered[-longest:] if longest else ""
        self._text = tail + held
        self._sent = self._tail = len(tail)
        self._break = len(self._text)
        #: Whether text must still go through `pass_on`.
        self.open = bool(self._text)

    def watches(self, is_text: bool) -> bool:
        """Whether further chunks of this kind must be parsed, instead of taking the fast path."""
        followers = filter(None, (self.follower, self.audit))
        return (
            self.open
            or bool(self.repeated_prefix)
            or any(each.watches(is_text) for each in followers)
        )

    def pass_on(self, text: str, last: bool) -> str:
        """Add new text, and return what may be sent now. Sets `finish` if a stop string matches."""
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
