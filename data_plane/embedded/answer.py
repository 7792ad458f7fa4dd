"""Incremental detokenization and output parsing for one choice.

Each sampled token is decoded and appended to the text, which is then split into reasoning, content
and tool calls. Text that could be the start of a stop string or a tool call is withheld until later
tokens decide it.
"""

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
    """The output that is ready to send after a token."""

    reasoning: str
    text: str
    calls: list[ToolCall]


class OutputFormat(NamedTuple):
    """How to constrain and parse an answer: reasoning, a grammar and tool calls."""

    # Whether the first token may open a reasoning block, and whether the prompt already did.
    may_reason: bool = False
    is_reasoning: bool = False
    guide: Guide | None = None
    splitter: CallSplitter | None = None


class Answer:
    """The output state of one choice.

    The state depends only on the tokens, so replaying them resumes an answer exactly.
    """

    def __init__(
        self,
        parameters: Parameters,
        vocabulary: Vocabulary,
        max_tokens: int,
        output_format: OutputFormat,
    ) -> None:
        self.tokens: list[int] = []
        # The text decoded so far, cut at any stop string and without the reasoning markers.
        self.text = ""
        # The finish reason is "stop", "length" or "tool_calls" once the answer has ended.
        self.finish_reason = self.stop_string = ""
        self.reasoning_tokens = 0
        self._parameters = parameters
        self._vocabulary = vocabulary
        self._max_tokens = max_tokens
        self._may_reason, self._is_reasoning, self.guide, self._splitter = output_format
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        # Offsets into `text`: the end of the reasoning, and the end of what has been sent.
        self._reasoning_end = self._sent = 0
        # Whether whitespace after a reasoning marker is still being skipped.
        self._skips_whitespace = output_format.is_reasoning

    def allowed(self) -> NDArray[np.bool_] | None:
        """Return the mask of tokens that may come next, or None if all may."""
        vocabulary, ends = self._vocabulary, self._parameters.end_tokens
        if self.guide is None:
            return None
        if self._is_reasoning:
            allowed = np.ones(vocabulary.size, np.bool_)
            allowed[list(ends)] = False
            return allowed
        allowed = self.guide.allowed(vocabulary.size, ends)
        if self._may_reason and not self.tokens:
            allowed[vocabulary.reasoning_markers[0]] = True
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
        if self._skips_whitespace:
            self._skips_whitespace = not (new := new.lstrip())
        self.text += new
        if self._is_reasoning:
            self._reasoning_end = len(self.text)
        if len(self.tokens) > self._parameters.min_tokens:
            self._cut_at_stop(known)

    def take(self) -> Pieces:
        """Return the unsent output, except a suffix that may start a stop string or a tool call."""
        end = len(self.text) if self.finish_reason else self._start_of_possible_stop()
        new, reasoning = self.text[self._sent : end], max(self._reasoning_end - self._sent, 0)
        self._sent += len(new)
        if self._splitter is None:
            return Pieces(new[:reasoning], new[reasoning:], [])
        return Pieces(
            new[:reasoning], *self._splitter.feed(new[reasoning:], bool(self.finish_reason))
        )

    def resume(self, progress: Progress) -> None:
        """Restore the state from the output that the client already received.

        Raises Failure if this model cannot have produced that output.
        """
        is_parsed = self._may_reason or self._is_reasoning or self._splitter is not None
        tokens = list(progress.token_ids)
        if not (tokens or progress.reasoning or progress.tool_calls_json):
            tokens = self._vocabulary.encode_answer(progress.text) or []
        if progress.finish_reason and tokens and not is_parsed:
            self.tokens, self.finish_reason = tokens, progress.finish_reason
            return
        replayed = ReceivedChoice()
        for token in tokens:
            if self.finish_reason or not 0 <= token < self._vocabulary.size:
                break
            self.add(token)
            if is_parsed:
                reasoning, text, calls = self.take()
                replayed.add(
                    Choice(
                        reasoning_content=reasoning, text=text, tool_calls_json=write_calls(calls)
                    )
                )
        if not is_parsed and self.text.startswith(progress.text):
            replayed.add(Choice(text=progress.text))
            self._sent = len(progress.text)
        fits = len(self.tokens) == len(tokens) and not (self.guide and self.guide.failure)
        if not fits or _parts_of(replayed.progress(0)) != _parts_of(progress):
            message = f"the text and the tokens of choice {progress.index} do not fit this request"
            raise Failure(REASON_CANNOT_RESUME, message, "resume")
        self.finish_reason = progress.finish_reason or self.finish_reason

    def _bytes_of(self, token: int) -> bytes:
        """Return the bytes that a token adds, and update the reasoning and grammar state."""
        markers = self._vocabulary.reasoning_markers
        opens = self._may_reason and len(self.tokens) == 1 and token == markers[0]
        if opens or (self._is_reasoning and token == markers[1]):
            self._is_reasoning, self._skips_whitespace = opens, True
            return b""
        if self._is_reasoning:
            self.reasoning_tokens += 1
        elif self.guide is not None:
            self.guide.add(token)
        return self._vocabulary.visible_bytes(token)

    def _cut_at_stop(self, known: int) -> None:
        """Finish at the first stop string that extends past the first `known` characters."""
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
