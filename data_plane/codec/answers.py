"""Answers as an OpenAI client reads them.

A verbatim output keeps what its engine wrote, but for the model's name. Any other output is bare,
and is dressed here in the fields that OpenAI's API has.
"""

import base64
import random
import secrets
import struct
import time

from data_plane.codec.jsontext import Object, dump
from data_plane.codec.outputs import output_json, usage_json
from data_plane.codec.requests import Kind
from tokenplane.v1.output_pb2 import Output, Usage
from tokenplane.v1.step_pb2 import End

_ID_PREFIX = {"chat": "chatcmpl-", "completion": "cmpl-"}
_OBJECT = {"chat": "chat.completion", "completion": "text_completion"}
_CHUNK_OBJECT = {"chat": "chat.completion.chunk", "completion": "text_completion"}
_DONE = b"data: [DONE]\n\n"


def plain_answer(kind: Kind, output: Output, end: End, model: str, as_base64: bool) -> bytes:
    """The body of a plain answer. `as_base64` is what the client asked of embeddings."""
    value = output_json(kind, output, streamed=False)
    if output.verbatim:
        return dump(_renamed(value, model))
    if kind == "embedding":
        data = [_dress_embedding(*each, as_base64) for each in enumerate(value.pop("data", ()))]
        dressed: Object = {"object": "list", "data": data, "model": model}
    else:
        choices = [_dress_choice(kind, choice) for choice in value.pop("choices", ())]
        dressed = _heading(kind, _OBJECT, model) | {"choices": choices}
    if "usage" not in value and end.HasField("usage"):
        value["usage"] = usage_json(end.usage)
    return dump(dressed | value)


class Chunks:
    """Writes one streamed answer as server-sent events. Its engine may change on the way."""

    __slots__ = (
        "_ends_verbatim",
        "_heading",
        "_include_usage",
        "_is_own_heading",
        "_kind",
        "_model",
        "_prefix",
        "_suffix",
        "_usage",
        "_usage_sent",
        "_with_role",
    )

    def __init__(self, kind: Kind, model: str, include_usage: bool) -> None:
        self._kind, self._model, self._include_usage = kind, model, include_usage
        self._heading: Object = {}
        self._is_own_heading = self._ends_verbatim = self._usage_sent = False
        self._with_role: set[int] = set()
        self._usage: Usage | None = None
        # What stands around the text in a plain delta's event.
        self._prefix = self._suffix = b""

    def text(self, text: str) -> bytes:
        """The event of a plain delta, or nothing. This runs for every token."""
        if not text and not self._ends_verbatim:
            return b""
        if self._prefix:
            return b"".join((self._prefix, dump(text), self._suffix))
        has_begun = bool(self._heading)
        event = _event(self._chunk([self._dress_delta(self._delta_of(text))]))
        if has_begun:  # The first token does not wait for this.
            self._prepare(self._chunk([self._dress_delta(self._delta_of(text))]))
        return event

    def output(self, output: Output) -> bytes:
        """The event of any other output, or nothing. Raises Failure if its JSON is broken."""
        value = output_json(self._kind, output, streamed=True)
        self._ends_verbatim = output.verbatim
        if output.verbatim:
            event = _event(self._continue(value, output))
            if output.template and output.choices:
                self._prepare(value)
            return event
        if value.pop("usage", None):
            self._usage = output.usage
        news = [self._dress_delta(each) for each in value.pop("choices", ()) if _has_news(each)]
        return _event(self._chunk(news) | value) if news else b""

    def ending(self, end: End) -> bytes:
        """The last events of an answer that went well."""
        usage = end.usage if end.HasField("usage") else self._usage
        if usage is None or not self._include_usage or self._usage_sent or self._ends_verbatim:
            return _DONE
        return _event(self._chunk([]) | {"usage": usage_json(usage)}) + _DONE

    def _continue(self, value: Object, output: Output) -> Object:
        """Make a verbatim chunk part of this answer."""
        if self._is_own_heading:  # Only the facade knows the id under which the answer began.
            value.update({key: self._heading[key] for key in ("id", "created") if key in value})
        elif not self._heading and output.id:
            self._heading = _heading(self._kind, _CHUNK_OBJECT, self._model)
            self._heading.update(id=output.id, created=output.created)
        self._with_role.update(choice.index for choice in output.choices)
        self._usage_sent = self._usage_sent or bool(output.usage.total_tokens)
        return _renamed(value, self._model)

    def _chunk(self, choices: list[Object]) -> Object:
        if not self._heading:
            self._heading = _heading(self._kind, _CHUNK_OBJECT, self._model)
            self._is_own_heading = True
        chunk = self._heading | {"choices": choices}
        if self._include_usage:
            chunk["usage"] = None
        return chunk

    def _delta_of(self, text: str) -> Object:
        return {"delta": {"content": text}} if self._kind == "chat" else {"text": text}

    def _dress_delta(self, choice: Object) -> Object:
        if self._kind != "chat":
            return _dress_choice(self._kind, choice)
        choice = {"index": 0, "delta": {}, "logprobs": None, "finish_reason": None, **choice}
        if choice["index"] not in self._with_role:
            self._with_role.add(choice["index"])
            choice["delta"] = {"role": "assistant"} | choice["delta"]
        return choice

    def _prepare(self, chunk: Object) -> None:
        """Take the prefix and the suffix from a chunk, which is spoilt by it."""
        mark = secrets.token_hex()
        choice = chunk["choices"][0]
        if self._kind == "chat":
            choice["delta"] = (choice.get("delta") or {}) | {"content": mark}
        else:
            choice["text"] = mark
        self._prefix, _, self._suffix = _event(chunk).partition(dump(mark))


def _event(value: Object) -> bytes:
    return b"data: %b\n\n" % dump(value)


def _renamed(value: Object, model: str) -> Object:
    if model and "model" in value:
        value["model"] = model
    return value


def _heading(kind: Kind, objects: dict[str, str], model: str) -> Object:
    id = f"{_ID_PREFIX[kind]}{random.getrandbits(128):032x}"
    return {"id": id, "object": objects[kind], "created": int(time.time()), "model": model}


def _has_news(choice: Object) -> bool:
    """Whether there is more than a token id whose text is still to come."""
    return any(
        value not in ("", {"content": ""}) for key, value in choice.items() if key != "index"
    )


def _dress_choice(kind: Kind, choice: Object) -> Object:
    if kind != "chat":
        return {"index": 0, "text": "", "logprobs": None, "finish_reason": None} | choice
    message = choice.get("message") or {}
    content = None if "tool_calls" in message else ""
    choice["message"] = {"role": "assistant", "content": content} | message
    return {"index": 0, "message": None, "logprobs": None, "finish_reason": None} | choice


def _dress_embedding(index: int, value: Object, as_base64: bool) -> Object:
    if as_base64 and type(vector := value.get("embedding")) is list:
        value["embedding"] = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
    return {"object": "embedding", "index": index} | value
