"""What a client has received of a streamed answer, kept so that another engine can go on."""

from array import array

import msgspec

from data_plane.transport.failure import Failure
from data_plane.transport.requests import choice_count, generation_of, resume_of
from data_plane.transport.seam import Sink
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.request_pb2 import Progress, Request, Resume
from tokenplane.v1.step_pb2 import End


class _Written:
    """One choice. Bytes and an array take a tenth of the memory of lists of objects."""

    __slots__ = ("deltas", "finish_reason", "has_all_ids", "has_role", "hint", "text", "token_ids")

    def __init__(self, progress: Progress | None = None) -> None:
        self.text = bytearray()
        self.token_ids = array("i")
        self.deltas = 0
        self.finish_reason = ""
        self.has_all_ids = True
        self.has_role = False
        self.hint = b""
        if progress is not None:
            self.hint = progress.resume_hint
            self.text += progress.text.encode()
            self.token_ids.extend(progress.token_ids)
            self.deltas = progress.deltas
            self.finish_reason = progress.finish_reason
            self.has_all_ids = bool(self.token_ids) or not self.text


class Transcript:
    """A sink that passes the outputs of several attempts on as one answer, and remembers them."""

    __slots__ = (
        "_choices",
        "_first",
        "_head",
        "_interrupted",
        "_model",
        "_obstacle",
        "_request",
        "_sink",
        "_usage_sent",
        "announced",
        "seed",
        "weights_version",
    )

    def __init__(self, request: Request, sink: Sink) -> None:
        self._request = request
        self._sink = sink
        self._choices: dict[int, _Written] = {}
        self._head: tuple[str, int] | None = None
        self._obstacle = self._model = ""
        self._usage_sent = self._interrupted = False
        self.announced = False
        #: The weights that the answer is bound to, once the client has been told of them.
        self.weights_version: str | None = None
        self.seed = 0
        if resume := resume_of(request):
            self._choices = {progress.index: _Written(progress) for progress in resume.choices}
            self.weights_version, self.seed = resume.weights_version, resume.seed
        self._first = self._choices.get(0) or self._choices.setdefault(0, _Written())

    def accepted(self, origin: Origin) -> None:
        if not self.announced:
            self.announced, self._model = True, origin.model
            self.weights_version, self.seed = origin.weights_version, origin.seed
            self._sink.accepted(origin)

    def text(self, text: str, token_id: int) -> None:
        written = self._first
        written.text += text.encode()
        written.deltas += 1
        if token_id >= 0:
            written.token_ids.append(token_id)
        elif text:
            written.has_all_ids = False
        self._sink.text(text, token_id)

    def output(self, output: Output) -> None:
        if output.id:
            if self._head is None:
                self._head = (output.id, output.created)
            elif output.id != self._head[0]:
                output.id, output.created = self._head
        for choice in output.choices:
            self._record(choice)
        if output.raw:
            self._obstacle = "a relayed stream"
        if output.HasField("usage") and self._all_finished():
            self._usage_sent = True
        self._sink.output(output)

    def end(self, end: End) -> None:
        self._sink.end(end)

    @property
    def begun(self) -> bool:
        """Whether the client has something that a fresh start would repeat."""
        return bool(self._obstacle) or any(
            written.text or written.token_ids or written.finish_reason
            for written in self._choices.values()
        )

    @property
    def deltas(self) -> int:
        return sum(written.deltas for written in self._choices.values())

    @property
    def complete(self) -> bool:
        """Whether the client has all that it asked for, so that a lost ending does not matter."""
        wants_usage = generation_of(self._request).stream_options.include_usage
        return self._all_finished() and (self._usage_sent or not wants_usage)

    def write_resume(self) -> None:
        """Put into the request what its next attempt must not send again, or raise Failure."""
        self._interrupted = True
        if self._obstacle:
            raise Failure(REASON_CANNOT_RESUME, f"{self._obstacle} cannot be resumed")
        if self._model:  # On another replica, "default" or an alias may mean another model.
            getattr(self._request, self._request.WhichOneof("body") or "").model = self._model
        if self.weights_version is None or self._request.HasField("relay"):
            return
        resume = Resume(weights_version=self.weights_version, seed=self.seed)
        for index, written in sorted(self._choices.items()) if self.begun else ():
            resume.choices.add(
                index=index,
                text=written.text.decode(),
                token_ids=written.token_ids if written.has_all_ids else (),
                deltas=min(written.deltas, 2**32 - 1),
                finish_reason=written.finish_reason,
                resume_hint=written.hint,
            )
        generation_of(self._request).resume.CopyFrom(resume)

    def _all_finished(self) -> bool:
        finished = sum(bool(written.finish_reason) for written in self._choices.values())
        return finished >= choice_count(self._request)

    def _record(self, choice: Choice) -> None:
        written = self._choices.get(choice.index)
        if written is None:
            written = self._choices[choice.index] = _Written()
        written.hint = choice.resume_hint or written.hint
        if choice.role:
            if self._interrupted and (written.has_role or written.deltas):
                choice.ClearField("role")
            written.has_role = True
        if choice.text or choice.token_ids:
            written.text += choice.text.encode()
            written.token_ids.extend(choice.token_ids)
            written.has_all_ids &= bool(choice.token_ids)
            written.deltas += 1
        written.finish_reason = choice.finish_reason or written.finish_reason
        # No engine can put its parsers back into the middle of these.
        if not self._obstacle and (
            choice.reasoning_content
            or _says_something(choice.tool_calls_json)
            or _says_something(choice.message_extra_json)
        ):
            self._obstacle = "an answer with reasoning, tool calls or other parsed output"


def _says_something(json: str) -> bool:
    """Whether JSON text holds more than nulls and empty values."""
    try:
        value = msgspec.json.decode(json) if json else None
    except (msgspec.DecodeError, RecursionError):
        return True
    return any(value.values()) if isinstance(value, dict) else bool(value)
