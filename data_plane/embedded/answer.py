"""One choice's answer: from tokens to the text that may be sent, and to its end."""

import codecs

from data_plane.contract.failure import Failure
from data_plane.embedded.parameters import Parameters
from data_plane.embedded.vocabulary import Vocabulary
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.request_pb2 import Progress


class Answer:
    """Its whole state follows from its tokens, so replaying them resumes it exactly."""

    def __init__(self, parameters: Parameters, vocabulary: Vocabulary, max_tokens: int) -> None:
        self.tokens: list[int] = []
        #: All whole characters so far, up to a stop string.
        self.text = ""
        #: "stop" or "length" once it has ended.
        self.finish_reason = ""
        self._parameters = parameters
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._sent = 0

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._parameters.end_tokens:
            self.finish_reason, data = "stop", b""
        else:
            self.finish_reason = "length" if len(self.tokens) >= self._max_tokens else ""
            data = self._vocabulary.shown(token)
        known = len(self.text)
        self.text += self._decoder.decode(data, final=bool(self.finish_reason))
        if len(self.tokens) > self._parameters.min_tokens:
            self._cut_at_stop(known)

    def take_text(self) -> str:
        """The text not sent yet, without an ending that a stop string may grow from."""
        end = len(self.text) if self.finish_reason else self._start_of_possible_stop()
        text = self.text[self._sent : end]
        self._sent += len(text)
        return text

    def resume(self, progress: Progress) -> None:
        """Go on from what the client has. Raises Failure if this model cannot have said that."""
        tokens = list(progress.token_ids) or self._vocabulary.encode_answer(progress.text) or []
        if progress.finish_reason:
            self.tokens, self.finish_reason = tokens, progress.finish_reason
            return
        for token in tokens:
            if self.finish_reason or not 0 <= token < self._vocabulary.size:
                break
            self.add(token)
        if len(self.tokens) < len(tokens) or not self.text.startswith(progress.text):
            message = f"the text and the tokens of choice {progress.index} do not fit this request"
            raise Failure(REASON_CANNOT_RESUME, message, "resume")
        self._sent = len(progress.text)

    def _cut_at_stop(self, known: int) -> None:
        """End at the first stop string that reaches past the first `known` characters."""
        found = (
            self.text.find(stop, max(known - len(stop) + 1, 0)) for stop in self._parameters.stop
        )
        if starts := [start for start in found if start >= 0]:
            self.text, self.finish_reason = self.text[: min(starts)], "stop"

    def _start_of_possible_stop(self) -> int:
        for start in range(self._sent, len(self.text)):
            ending = self.text[start:]
            if any(stop.startswith(ending) for stop in self._parameters.stop):
                return start
        return len(self.text)
