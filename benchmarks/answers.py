"""Questions, and the check that an answer is whole. Every benchmark engine gives the same one."""

import secrets
from dataclasses import dataclass
from typing import Self

import msgspec

from data_plane.simulated.text import answer_text

MODEL = "simulated"
#: Each token of an answer begins with this, and nothing else in a reply does.
TOKEN_MARK = b" sim"
_PROSE = "A router reads each prompt, picks an engine, and relays the answer as it comes. "


class Question:
    """A chat request. It is encoded ahead, so that a large one does not hold up other clients."""

    def __init__(self, prompt: str, tokens: int, stream: bool) -> None:
        self.prompt = prompt
        self.tokens = tokens
        self.stream = stream
        messages = [{"role": "user", "content": prompt}]
        self.body = msgspec.json.encode(
            {"model": MODEL, "messages": messages, "max_tokens": tokens, "stream": stream}
        )

    @classmethod
    def distinct(cls, tokens: int, stream: bool, size: int = 1000) -> Self:
        """A prompt of `size` bytes that shares no prefix with any other."""
        prompt = f"{secrets.token_hex(8)} {_PROSE * (size // len(_PROSE) + 1)}"
        return cls(prompt[:size], tokens, stream)


@dataclass(frozen=True, slots=True)
class Fault:
    """What is wrong with an answer. A corrupted one looked fine to its client; others did not."""

    corrupted: bool
    reason: str


class _Text(msgspec.Struct):
    content: str | None = None


class _Choice(msgspec.Struct):
    delta: _Text | None = None
    message: _Text | None = None
    finish_reason: str | None = None

    @property
    def text(self) -> str:
        return (self.delta or self.message or _Text()).content or ""


class _Chunk(msgspec.Struct):
    id: str = ""
    choices: list[_Choice] = []
    error: object = None


def fault_of(question: Question, status: int, body: bytes) -> Fault | None:
    """None if the reply holds exactly the expected tokens, under one id, with one ending."""
    if status != 200:
        return Fault(False, f"status {status}: {body[:200]!r}")
    events = [body]
    if question.stream:
        events = [line[5:].strip() for line in body.splitlines() if line.startswith(b"data:")]
    done = not question.stream or (events[-1:] == [b"[DONE]"] and bool(events.pop()))
    try:
        chunks = msgspec.json.decode(b"[%b]" % b",".join(events), type=list[_Chunk])
    except msgspec.DecodeError as error:
        return Fault(done, f"not an answer: {error}")
    if errors := [chunk.error for chunk in chunks if chunk.error]:
        return Fault(False, f"error event: {errors[0]}")
    if not done:
        return Fault(False, "the stream was cut short")
    choices = [choice for chunk in chunks for choice in chunk.choices]
    if "".join(choice.text for choice in choices) != answer_text(question.prompt, question.tokens):
        return Fault(True, "tokens were lost, repeated or changed")
    if [choice.finish_reason for choice in choices if choice.finish_reason] != ["length"]:
        return Fault(True, "the answer does not end exactly once")
    if len({chunk.id for chunk in chunks}) != 1:
        return Fault(True, "the id changes within the answer")
    return None
