"""An attempt as the embedded engine works on it: one sequence of tokens for each choice."""

import asyncio
from typing import NamedTuple

import numpy as np

from data_plane.codec.jsontext import dump
from data_plane.contract.calls import new_call_id, write_calls
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import Failure
from data_plane.contract.requests import generation_of
from data_plane.embedded.answer import Answer, Form, Pieces
from data_plane.embedded.calls import CallSplitter
from data_plane.embedded.config import Floats
from data_plane.embedded.kv import Kv
from data_plane.embedded.model import Model
from data_plane.embedded.parameters import read_parameters
from data_plane.embedded.prompts import read_prompts
from data_plane.embedded.sampling import log_probabilities, sample
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.output_pb2 import Choice, Logprob, Output
from tokenplane.v1.profile_pb2 import ROLE_PREFILL


class Pick(NamedTuple):
    """A sampled token. If they were asked for, its log probability and then the alternatives."""

    token: int
    logprobs: list[tuple[int, float]]


class Sequence:
    """One choice's prompt and answer."""

    def __init__(self, job: "Job", index: int, prompt: list[int], answer: Answer) -> None:
        self.job = job
        self.index = index
        self.prompt = prompt
        self.answer = answer
        #: None while it waits for memory.
        self.kv: Kv | None = None
        #: How much of the prompt was cached when its turn first came.
        self.cached: int | None = None
        #: Whether its prompt has been computed.
        self.prefilled = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer.tokens)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer.tokens


class Job:
    """Making one tokenises its prompts, so do that off the event loop. Raises Failure."""

    def __init__(self, attempt: Attempt, model: Model) -> None:
        request, vocabulary = attempt.request, model.vocabulary
        self.attempt = attempt
        self.salt = generation_of(request).cache_salt
        self.hashes = list(attempt.prefix_hashes)
        self.only_prefills = attempt.start.leg.role == ROLE_PREFILL
        #: Set when all of its sequences have ended, or `failure` is set.
        self.ended = asyncio.Event()
        self.failure: Failure | None = None
        self._vocabulary = vocabulary
        self._parameters = read_parameters(request, vocabulary.size, vocabulary.end_tokens)
        self.sequences: list[Sequence] = []
        prompts, agent = read_prompts(request, self._parameters, model), self._parameters.agent
        guide = model.grammars.guide(agent) if agent.has_grammar else None
        for prompt in prompts:
            max_tokens = self._parameters.max_tokens or model.context - len(prompt)
            for _ in range(self._parameters.n):
                splitter = CallSplitter(model.call_format) if agent.callable else None
                form = Form(*self._reasoning_after(prompt), guide and guide.copy(), splitter)
                answer = Answer(self._parameters, vocabulary, max_tokens, form)
                self.sequences.append(Sequence(self, len(self.sequences), prompt, answer))
        self._ending_unsent = self._resume()

    def open_sequences(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.answer.finish_reason]

    def distinct_sequences(self) -> list[Sequence]:
        """The open sequences without repeats: those whose KV moves between the legs."""
        first: dict[tuple[int, ...], Sequence] = {}
        for sequence in self.open_sequences():
            first.setdefault(tuple(sequence.tokens), sequence)
        return list(first.values())

    def send_resumed_endings(self) -> None:
        """End the choices whose last token reached the client while their ending did not."""
        for sequence in self._ending_unsent:
            if any(pieces := sequence.answer.take()):
                self.attempt.output(Output(choices=[_choice_of(pieces, sequence.index)]))
            self._finish(sequence)

    def pick(self, sequence: Sequence, logits: Floats) -> Pick:
        """Choose a sequence's next token. It changes nothing, and runs in the model's thread."""
        parameters, position = self._parameters, len(sequence.answer.tokens)
        seed, scores = self.attempt.seed, logits
        if (allowed := sequence.answer.allowed()) is not None:
            scores = np.where(allowed, logits, -np.inf)
        token = sample(scores, sequence.tokens, position, parameters, seed, sequence.index)
        if parameters.logprobs is None:
            return Pick(token, [])
        return Pick(token, log_probabilities(logits, token, parameters.logprobs))

    def send(self, sequence: Sequence, pick: Pick) -> None:
        """Add a token to a sequence, and tell the client."""
        answer, offset = sequence.answer, len(sequence.answer.text)
        answer.add(pick.token)
        if failure := answer.guide and answer.guide.failure:
            self.failure, answer.finish_reason = failure, "error"
            return
        pieces = answer.take()
        delta = _delta_of(pieces)
        if delta is None or sequence.index or pick.logprobs or self._parameters.running_usage:
            choice = _choice_of(pieces, sequence.index)
            choice.token_ids.append(pick.token)
            if pick.logprobs:
                choice.logprobs.append(self._logprob(pick, offset))
            usage = None
            if self._parameters.running_usage:
                self.count_usage()
                usage = self.attempt.ending.usage
            self.attempt.output(Output(choices=[choice], usage=usage))
        else:
            self.attempt.delta(delta[0], pick.token, delta[1])
        if answer.finish_reason:
            self._finish(sequence)

    @property
    def prompt_tokens(self) -> int:
        """A prompt counts once, however many samples it has."""
        return sum(len(sequence.prompt) for sequence in self.sequences[:: self._parameters.n])

    def count_usage(self) -> None:
        firsts, leg = self.sequences[:: self._parameters.n], self.attempt.start.leg
        cached = sum(sequence.cached or 0 for sequence in firsts)
        self.attempt.usage(
            self.prompt_tokens,
            sum(len(sequence.answer.tokens) for sequence in self.sequences),
            leg.prefill_usage.cached_tokens if leg.HasField("prefill_usage") else cached,
        )
        if reasoning := sum(sequence.answer.reasoning_tokens for sequence in self.sequences):
            details = {"completion_tokens_details": {"reasoning_tokens": reasoning}}
            self.attempt.ending.usage.extra_json = dump(details).decode()

    def _finish(self, sequence: Sequence) -> None:
        """A stop string is named as vLLM names it."""
        choice = Choice(index=sequence.index, finish_reason=sequence.answer.finish_reason)
        if stop := sequence.answer.stop_string:
            choice.extra_json = dump({"stop_reason": stop}).decode()
        self.attempt.output(Output(choices=[choice]))

    def _reasoning_after(self, prompt: list[int]) -> tuple[bool, bool]:
        """Whether the answer may open reasoning, and whether the template has opened it."""
        marks = self._vocabulary.reasoning_marks
        if (
            not (marks and self.attempt.request.HasField("chat"))
            or self._parameters.agent.continues
        ):
            return False, False
        last = next((id for id in reversed(prompt) if self._vocabulary.bytes_of(id).strip()), -1)
        return last not in marks, last == marks[0]

    def _resume(self) -> list[Sequence]:
        """Replay what the client has. Gives the sequences that only lack their ending."""
        unresumed = {sequence.index: sequence for sequence in self.sequences}
        ending_unsent = []
        for progress in self.attempt.resume.choices if self.attempt.resume else ():
            if (sequence := unresumed.pop(progress.index, None)) is None:
                message = f"choice {progress.index} is not in this request, or is resumed twice"
                raise Failure(REASON_CANNOT_RESUME, message, "resume")
            sequence.answer.resume(progress)
            if sequence.answer.finish_reason and not progress.finish_reason:
                ending_unsent.append(sequence)
        return ending_unsent

    def _logprob(self, pick: Pick, offset: int) -> Logprob:
        entries = []
        for token, value in pick.logprobs:
            data = self._vocabulary.bytes_of(token)
            name = data.decode(errors="replace")
            entries.append(Logprob(token=name, logprob=value, token_bytes=data))
        chosen, *alternatives = entries
        chosen.top.extend(alternatives)
        if self.attempt.request.HasField("completion"):
            chosen.text_offset = offset
        return chosen


def _delta_of(pieces: Pieces) -> tuple[str, int] | None:
    """The text and kind of the one delta that says it all, if there is one.

    A token's pieces travel together, so that no break falls between them.
    """
    deltas = [each for each in ((pieces.reasoning, REASONING), (pieces.text, TEXT)) if each[0]]
    deltas += [(call.arguments, TOOL_ARGUMENTS + call.number) for call in pieces.calls]
    if len(deltas) > 1 or any(call.name for call in pieces.calls):
        return None
    return deltas[0] if deltas else ("", TEXT)


def _choice_of(pieces: Pieces, index: int) -> Choice:
    for call in pieces.calls:
        if call.name:
            call.id, call.type = new_call_id(), "function"
    return Choice(
        index=index,
        text=pieces.text or (None if any(pieces) else ""),
        reasoning_content=pieces.reasoning or None,
        tool_calls_json=write_calls(pieces.calls) or None,
    )
