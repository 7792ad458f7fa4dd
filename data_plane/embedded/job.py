"""The embedded engine's state for one attempt, with one token sequence per choice."""

import asyncio
from typing import NamedTuple

import numpy as np

from data_plane.codec.jsontext import dump
from data_plane.contract.calls import new_call_id, write_calls
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import Failure
from data_plane.contract.requests import generation_of
from data_plane.embedded.answer import Answer, OutputFormat, Pieces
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


class SampledToken(NamedTuple):
    """A sampled token and, if requested, its log probability followed by the top alternatives."""

    token: int
    logprobs: list[tuple[int, float]]


class Sequence:
    """One choice's prompt and answer."""

    def __init__(self, job: "Job", index: int, prompt: list[int], answer: Answer) -> None:
        self.job = job
        self.index = index
        self.prompt = prompt
        self.answer = answer
        # None while the sequence waits for KV memory.
        self.kv: Kv | None = None
        # The number of prompt tokens found in the prefix cache when it was first scheduled.
        self.cached: int | None = None
        self.prefilled = False

    def __len__(self) -> int:
        return len(self.prompt) + len(self.answer.tokens)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer.tokens


class Job:
    """One attempt and its sequences.

    The constructor tokenizes the prompts, so call it off the event loop. It raises Failure for an
    invalid request.
    """

    def __init__(self, attempt: Attempt, model: Model) -> None:
        request, vocabulary = attempt.request, model.vocabulary
        self.attempt = attempt
        self.salt = generation_of(request).cache_salt
        self.hashes = list(attempt.prefix_hashes)
        self.only_prefills = attempt.start.leg.role == ROLE_PREFILL
        # Set when all sequences have finished, or when `failure` is set.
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
                output_format = OutputFormat(
                    *self._reasoning_after(prompt), guide and guide.copy(), splitter
                )
                answer = Answer(self._parameters, vocabulary, max_tokens, output_format)
                self.sequences.append(Sequence(self, len(self.sequences), prompt, answer))
        self._ending_unsent = self._resume()

    def open_sequences(self) -> list[Sequence]:
        return [sequence for sequence in self.sequences if not sequence.answer.finish_reason]

    def distinct_sequences(self) -> list[Sequence]:
        """Return the unfinished sequences without duplicates, for the KV transfer."""
        first: dict[tuple[int, ...], Sequence] = {}
        for sequence in self.open_sequences():
            first.setdefault(tuple(sequence.tokens), sequence)
        return list(first.values())

    def send_resumed_endings(self) -> None:
        """Finish resumed choices whose last token reached the client without an ending."""
        for sequence in self._ending_unsent:
            if any(pieces := sequence.answer.take()):
                self.attempt.output(Output(choices=[_choice_of(pieces, sequence.index)]))
            self._finish(sequence)

    def sample_token(self, sequence: Sequence, logits: Floats) -> SampledToken:
        """Sample a sequence's next token. Runs in the model thread and has no side effects."""
        parameters, position = self._parameters, len(sequence.answer.tokens)
        seed, scores = self.attempt.seed, logits
        if (allowed := sequence.answer.allowed()) is not None:
            scores = np.where(allowed, logits, -np.inf)
        token = sample(scores, sequence.tokens, position, parameters, seed, sequence.index)
        if parameters.logprobs is None:
            return SampledToken(token, [])
        return SampledToken(token, log_probabilities(logits, token, parameters.logprobs))

    def send(self, sequence: Sequence, sampled: SampledToken) -> None:
        """Append a token to a sequence and stream the resulting output to the client."""
        answer, offset = sequence.answer, len(sequence.answer.text)
        answer.add(sampled.token)
        if failure := answer.guide and answer.guide.failure:
            self.failure, answer.finish_reason = failure, "error"
            return
        pieces = answer.take()
        delta = _delta_of(pieces)
        if delta is None or sequence.index or sampled.logprobs or self._parameters.running_usage:
            choice = _choice_of(pieces, sequence.index)
            choice.token_ids.append(sampled.token)
            if sampled.logprobs:
                choice.logprobs.append(self._logprob(sampled, offset))
            usage = None
            if self._parameters.running_usage:
                self.count_usage()
                usage = self.attempt.ending.usage
            self.attempt.output(Output(choices=[choice], usage=usage))
        else:
            self.attempt.delta(delta[0], sampled.token, delta[1])
        if answer.finish_reason:
            self._finish(sequence)

    @property
    def prompt_tokens(self) -> int:
        """The total prompt tokens. A prompt counts once, regardless of `n`."""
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
        """Send the finish reason. A matched stop string goes in `stop_reason`, as in vLLM."""
        choice = Choice(index=sequence.index, finish_reason=sequence.answer.finish_reason)
        if stop := sequence.answer.stop_string:
            choice.extra_json = dump({"stop_reason": stop}).decode()
        self.attempt.output(Output(choices=[choice]))

    def _reasoning_after(self, prompt: list[int]) -> tuple[bool, bool]:
        """Return whether the answer may open a reasoning block, and whether the prompt did."""
        markers = self._vocabulary.reasoning_markers
        if (
            not (markers and self.attempt.request.HasField("chat"))
            or self._parameters.agent.continues
        ):
            return False, False
        last = next((id for id in reversed(prompt) if self._vocabulary.bytes_of(id).strip()), -1)
        return last not in markers, last == markers[0]

    def _resume(self) -> list[Sequence]:
        """Replay the output that the client has.

        Return sequences that only lack a finish reason.
        """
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

    def _logprob(self, sampled: SampledToken, offset: int) -> Logprob:
        entries = []
        for token, value in sampled.logprobs:
            data = self._vocabulary.bytes_of(token)
            name = data.decode(errors="replace")
            entries.append(Logprob(token=name, logprob=value, token_bytes=data))
        chosen, *alternatives = entries
        chosen.top.extend(alternatives)
        if self.attempt.request.HasField("completion"):
            chosen.text_offset = offset
        return chosen


def _delta_of(pieces: Pieces) -> tuple[str, int] | None:
    """Return the text and kind of a single delta for `pieces`, or None if one cannot hold them.

    All output of one token is sent in one message, so that a failure cannot split it.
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
