"""Merges several attempts, possibly on different engines, into one streamed answer.

Every delta and output of a streamed request passes through its transcript, which:

- Makes the attempts look like one response. The origin is sent once, every chunk has the first
  chunk's id and timestamp, and each choice sends its role once.
- Records what the client has received, so that the next attempt can resume from there.
- Determines whether the answer is resumable at all. Routing decides which engine can resume it.

The control plane keeps a transcript to survive an engine failure. A separate facade keeps its own
to survive a control plane failure.
"""

import random
import time

from data_plane.answers.choice import ReceivedChoice
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Sink
from data_plane.contract.requests import choice_count, generation_of, resume_of, wants_usage
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request, Resume
from tokenplane.v1.step_pb2 import End


def new_answer_id(is_chat: bool) -> str:
    return f"{'chatcmpl' if is_chat else 'cmpl'}-{random.getrandbits(128):032x}"


class Transcript:
    """A sink that records the output and forwards it to the client's sink."""

    __slots__ = (
        "_choices",
        "_fallback_identity",
        "_first",
        "_identity",
        "_interrupted",
        "_kind",
        "_model",
        "_new_deltas",
        "_part",
        "_relayed",
        "_request",
        "_sink",
        "_token_ids",
        "_usage_sent",
        "seed",
        "weights_version",
    )

    def __init__(self, request: Request, sink: Sink) -> None:
        self._request = request
        self._sink = sink
        self._first = ReceivedChoice()
        self._choices = {0: self._first}
        # Cached for the per-token path: choice 0's buffer for the latest delta kind, and its ids.
        self._kind, self._part, self._token_ids = -1, bytearray(), self._first.token_ids
        self._new_deltas = 0
        # The (id, created) that the client has seen, and a fallback for engines that send none.
        self._identity: tuple[str, int] | None = None
        self._fallback_identity: tuple[str, int] | None = None
        self._model = ""
        self._usage_sent = self._interrupted = self._relayed = False
        # The weights version that the answer is pinned to, once the client has been sent it.
        self.weights_version: str | None = None
        self.seed = 0
        if resume := resume_of(request):
            for progress in resume.choices:
                self._choice(progress.index).restore(progress)
            self.weights_version, self.seed = resume.weights_version, resume.seed

    def accepted(self, origin: Origin) -> None:
        if self._fallback_identity is not None:
            return
        if not origin.answer_id:
            origin.answer_id = new_answer_id(self._request.HasField("chat"))
            origin.created = int(time.time())
        self._fallback_identity, self._model = (origin.answer_id, origin.created), origin.model
        self.weights_version, self.seed = origin.weights_version, origin.seed
        self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if kind != self._kind:
            self._kind, self._part = kind, self._first.parts[kind]
            self._identity = self._identity or self._fallback_identity
        self._part += text.encode()
        self._new_deltas += 1
        if token_id >= 0:
            self._token_ids.append(token_id)
        elif text:
            self._first.has_all_ids = False
        self._sink.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        self._count_deltas()
        if id := output.id:
            if self._identity is None:
                self._identity = (id, output.created)
            elif id != self._identity[0]:
                output.id, output.created = self._identity
        elif self._identity is None and not output.verbatim:
            self._identity = self._fallback_identity
        for choice in output.choices[:]:
            received = self._choice(choice.index)
            if choice.role:
                if self._interrupted and (received.has_role or received.deltas):
                    choice.ClearField("role")
                received.has_role = True
            received.add(choice)
        if output.raw:
            self._relayed = True
        if output.HasField("usage") and self.is_finished:
            self._usage_sent = True
        self._sink.output(output)

    def end(self, end: End) -> None:
        self._sink.end(end)

    @property
    def begun(self) -> bool:
        """Whether the client has output that a retry from scratch would duplicate."""
        return self._relayed or any(choice.begun for choice in self._choices.values())

    @property
    def deltas(self) -> int:
        self._count_deltas()
        return sum(choice.deltas for choice in self._choices.values())

    @property
    def complete(self) -> bool:
        """Whether the client has the entire response, so that losing the end event is harmless."""
        return self.is_finished and (self._usage_sent or not wants_usage(self._request))

    @property
    def is_finished(self) -> bool:
        """Whether every choice has its finish reason."""
        finished = sum(bool(choice.finish_reason) for choice in self._choices.values())
        return finished >= choice_count(self._request)

    @property
    def is_resumable(self) -> bool:
        return not (self._relayed or any(x.has_unknown_output for x in self._choices.values()))

    def resume(self) -> Resume:
        """Return the client's progress. Raises Failure if no engine could resume from it."""
        if self._relayed:
            raise Failure(REASON_CANNOT_RESUME, "a relayed stream cannot be resumed")
        self._count_deltas()
        resume = Resume(weights_version=self.weights_version or "", seed=self.seed)
        for index, choice in sorted(self._choices.items()) if self.begun else ():
            if choice.has_unknown_output:
                what = "an answer with other output than text, reasoning and tool calls"
                raise Failure(REASON_CANNOT_RESUME, f"{what} cannot be resumed")
            resume.choices.append(choice.progress(index))
        return resume

    def write_resume(self) -> Resume:
        """Store the client's progress in the request and return it. Raises like `resume`."""
        self._interrupted = True
        request, resume = self._request, self.resume()
        # Pin the model: on another replica, "default" or an alias may resolve differently.
        if self._model:
            getattr(request, request.WhichOneof("body") or "").model = self._model
        if self.weights_version is not None and not request.HasField("relay"):
            generation_of(request).resume.CopyFrom(resume)
        return resume

    def _count_deltas(self) -> None:
        self._first.deltas += self._new_deltas
        self._new_deltas = 0

    def _choice(self, index: int) -> ReceivedChoice:
        if (choice := self._choices.get(index)) is None:
            choice = self._choices[index] = ReceivedChoice()
        return choice
