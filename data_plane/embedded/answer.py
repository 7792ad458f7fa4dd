"""One choice's answer: from tokens to the reasoning, text and calls to send, and to its end."""

import codecs
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from data_plane.answers.choice import ReceivedChoice
from data_plane.contract.calls import ToolCall, read_calls, write_calls
from data_plane.contract.failure import Failure
from data_plane.embedded.calls import CallSplitter
from data_plane.embedded.grammar import Guide
from data_plane.embedded.parameters import Parameters
from data_plane.embedded.vocabulary import Vocabulary
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.output_pb2 import Choice
from tokenplane.v1.request_pb2 import Progress


class Pieces(NamedTuple):
    """What can be sent of an answer after a token."""

    reasoning: str
    text: str
    calls: list[ToolCall]


class Form(NamedTuple):
    """What an answer may have beside text."""

    #: Whether its first token may open reasoning, and whether its prompt has done so.
    may_reason: bool = False
    is_reasoning: bool = False
    guide: Guide | None = None
    splitter: CallSplitter | None = None


class Answer:
    """Its whole state follows from its tokens, so replaying them resumes it exactly."""

    def __init__(
        self, parameters: Parameters, vocabulary: Vocabulary, max_tokens: int, form: Form
    ) -> None:
        self.tokens: list[int] = []
        #: All whole characters so far, up to a stop string, without the marks of the reasoning.
        self.text = ""
        #: "stop", "length" or "tool_calls" once it has ended.
        self.finish_reason = self.stop_string = ""
        self.reasoning_tokens = 0
        self._parameters = parameters
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._may_reason, self._is_reasoning, self.guide, self._splitter = form
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        #: How much of the text is reasoning, and how much has been sent.
        self._reasoning_end = self._sent = 0
        #: Whether the blanks that follow a mark of the reasoning are yet to pass.
        self._skips_blanks = form.is_reasoning

    def allowed(self) -> NDArray[np.bool_] | None:
        """The tokens that may come next. None stands for all."""
        vocabulary, ends = self._vocabulary, self._parameters.end_tokens
        if self.guide is None:
            return None
        if self._is_reasoning:
            allowed = np.ones(vocabulary.size, np.bool_)
            allowed[list(ends)] = False
            return allowed
        allowed = self.guide.allowed(vocabulary.size, ends)
        if self._may_reason and not self.tokens:
            allowed[vocabulary.reasoning_marks[0]] = True
        return allowed

    def add(self, token: int) -> None:
        self.tokens.append(token)
        if token in self._parameters.end_tokens:
            has_calls = self._splitter is not None and self._splitter.count
            self.finish_reason, data = "tool_calls" if has_calls else "stop", b""
        else:
            self.finish_reason = "length" if len(self.tokens) >= self._max_tokens else ""
            data = self._bytes_of(token)
        known, new = len(self.text), self._decoder.decode(data, final=bool(self.finish_reason))
        if self._skips_blanks:
            self._skips_blanks = not (new := new.lstrip())
        self.text += new
        if self._is_reasoning:
            self._reasoning_end = len(self.text)
        if len(self.tokens) > self._parameters.min_tokens:
            self._cut_at_stop(known)

    def take(self) -> Pieces:
        """What is not sent yet, without an ending from which a stop string or a call may grow."""
        end = len(self.text) if self.finish_reason else self._start_of_possible_stop()
        new, reasoning = self.text[self._sent : end], max(self._reasoning_end - self._sent, 0)
        self._sent += len(new)
        if self._splitter is None:
            return Pieces(new[:reasoning], new[reasoning:], [])
        return Pieces(
            new[:reasoning], *self._splitter.feed(new[reasoning:], bool(self.finish_reason))
        )

    def resume(self, progress: Progress) -> None:
        """Go on from what the client has. Raises Failure if this model cannot have said that."""
        is_parsed = self._may_reason or self._is_reasoning or self._splitter is not None
        tokens = list(progress.token_ids)
        if not (tokens or progress.reasoning or progress.tool_calls_json):
            tokens = self._vocabulary.encode_answer(progress.text) or []
        if progress.finish_reason and tokens and not is_parsed:
            self.tokens, self.finish_reason = tokens, progress.finish_reason
            return
        said = ReceivedChoice()
        for token in tokens:
            if self.finish_reason or not 0 <= token < self._vocabulary.size:
                break
            self.add(token)
            if is_parsed:
                reasoning, text, calls = self.take()
                said.add(
                    Choice(
                        reasoning_content=reasoning, text=text, tool_calls_json=write_calls(calls)
                    )
                )
        if not is_parsed and self.text.startswith(progress.text):
            said.add(Choice(text=progress.text))
            self._sent = len(progress.text)
        fits = len(self.tokens) == len(tokens) and not (self.guide and self.guide.failure)
        if not fits or _parts_of(said.progress(0)) != _parts_of(progress):
            message = f"the text and the tokens of choice {progress.index} do not fit this request"
            raise Failure(REASON_CANNOT_RESUME, message, "resume")
        self.finish_reason = progress.finish_reason or self.finish_reason

    def _bytes_of(self, token: int) -> bytes:
        """What a token adds to the text. It moves the answer into or out of its reasoning."""
        marks = self._vocabulary.reasoning_marks
        opens = self._may_reason and len(self.tokens) == 1 and token == marks[0]
        if opens or (self._is_reasoning and token == marks[1]):
            self._is_reasoning, self._skips_blanks = opens, True
            return b""
        if self._is_reasoning:
            self.reasoning_tokens += 1
        elif self.guide is not None:
            self.guide.add(token)
        return self._vocabulary.shown(token)

    def _cut_at_stop(self, known: int) -> None:
        """End at the first stop string that reaches past the first `known` characters."""
        found = [
            (start, stop)
            for stop in self._parameters.stop
            if (start := self.text.find(stop, max(known - len(stop) + 1, 0))) >= 0
        ]
        if found:
            start, self.stop_string = min(found)
            self.text, self.finish_reason = self.text[:start], "stop"

    def _start_of_possible_stop(self) -> int:
        for start in range(self._sent, len(self.text)):
            ending = self.text[start:]
            if any(stop.startswith(ending) for stop in self._parameters.stop):
                return start
        return len(self.text)


def _parts_of(progress: Progress) -> object:
    calls = [(call.name, call.arguments) for call in read_calls(progress.tool_calls_json)]
    return progress.reasoning, progress.text, calls
