"""Serializes chat and completion answers, as a stream of chunks or as one response.

A verbatim output holds an HTTP engine's own JSON, and is passed on unchanged except for the model
name. Any other output is "bare", and the fields that OpenAI's API requires are added here.

Most chunks are written from a template (`event_template.py`). A sidecar flags the chunk to use as
the template. For an engine that sends bare deltas, the template is built here.
"""

import time
from abc import abstractmethod
from collections.abc import Sequence

from data_plane.answers.transcript import new_answer_id
from data_plane.apis.api import Api, WholeReply, Writer, event_of
from data_plane.apis.event_template import (
    TEXT_PLACEHOLDER,
    TIME_PLACEHOLDER,
    EventTemplate,
    template_of,
)
from data_plane.apis.verbatim import renamed, verbatim_body
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.outputs import output_json, usage_json
from data_plane.codec.requests import Kind, request_schema
from data_plane.contract.deltas import NO_TOKEN, as_output
from data_plane.contract.requests import wants_usage
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

_DONE = b"data: [DONE]\n\n"


class GenerationApi(Api):
    kind: Kind
    # The value of the `object` field in a unary response, and in a chunk.
    whole_object: str
    chunk_object: str

    def writer(self, request: Request) -> Writer:
        return ChoicesWriter(self, wants_usage(request))

    def schema(self) -> Object:
        return request_schema(self.kind)

    @abstractmethod
    def whole_choice(self, bare: Object) -> Object:
        """Complete a unary response's choice with the fields that the engine omitted."""

    @abstractmethod
    def chunk_choice(self, bare: Object, is_first: bool) -> Object:
        """Complete a chunk's choice. `is_first` is True for the choice's first chunk."""

    @abstractmethod
    def put_text(self, choice: Object, kind: int, text: str) -> None:
        """Set the text for a delta of this kind in a chunk's choice."""


class ChoicesWriter(Writer):
    __slots__ = (
        "_api",
        "_begun_choices",
        "_ends_verbatim",
        "_has_chunk",
        "_heading",
        "_include_usage",
        "_template_chunks",
        "_templates",
        "_usage",
        "_usage_sent",
    )

    def __init__(self, api: GenerationApi, include_usage: bool) -> None:
        self._api, self._include_usage = api, include_usage

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        api, output = self._api, outputs[-1] if outputs else Output()
        if output.verbatim:
            return WholeReply(verbatim_body(api.kind, output, origin.model))
        value = output_json(api.kind, output, streamed=False)
        choices = [api.whole_choice(choice) for choice in value.pop("choices", ())]
        if "usage" not in value and end.HasField("usage"):
            value["usage"] = usage_json(end.usage)
        id, now = new_answer_id(api.kind == "chat"), int(time.time())
        heading = {"id": id, "object": api.whole_object, "created": now, "model": origin.model}
        return WholeReply(dump(heading | {"choices": choices} | value))

    def begin(self, origin: Origin) -> bytes:
        # The fields that every bare chunk starts with.
        self._heading: Object = {
            "id": origin.answer_id,
            "object": self._api.chunk_object,
            "created": origin.created,
            "model": origin.model,
        }
        self._begun_choices: set[int] = set()
        self._has_chunk = self._ends_verbatim = self._usage_sent = False
        self._usage: Usage | None = None
        # Per delta kind, a chunk flagged as a template. It is compiled on first use.
        self._template_chunks: dict[int, tuple[Object, str]] = {}
        self._templates: dict[int, EventTemplate] = {}
        return b""

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        if not (text or self._ends_verbatim):
            return b""  # A token id whose text will come with a later delta.
        if (template := self._templates.get(kind) or self._new_template(kind)) is None:
            return self.output(as_output(text, NO_TOKEN, kind))
        return template.fill(text, timestamp)

    def template(self, kind: int) -> EventTemplate | None:
        return self._templates.get(kind)

    def output(self, output: Output) -> bytes:
        value = output_json(self._api.kind, output, streamed=True)
        self._ends_verbatim = output.verbatim
        if not self._has_chunk and output.id:
            self._heading["id"] = output.id
            self._heading["created"] = value.get("created", self._heading["created"])
            self._has_chunk = True
        if not output.verbatim:
            if value.pop("usage", None):
                self._usage = output.usage
            chunk = self._bare_chunk(value)
            return event_of(chunk) if chunk["choices"] else b""
        for choice in output.choices[:]:
            self._begun_choices.add(choice.index)
        if "usage" in value and output.usage.total_tokens:
            self._usage_sent = True
        if output.template and output.choices:
            self._template_chunks[output.template_kind] = value, output.timestamp_key
            self._templates.pop(output.template_kind, None)
        return event_of(renamed(value, self._heading["model"]))

    def ending(self, end: End) -> bytes:
        if not self._include_usage or self._usage_sent or self._ends_verbatim:
            return _DONE
        if (usage := end.usage if end.HasField("usage") else self._usage) is None:
            return _DONE
        return event_of(self._bare_chunk({"usage": usage_json(usage)})) + _DONE

    def _bare_chunk(self, value: Object) -> Object:
        choices = []
        for choice in filter(_has_output, value.pop("choices", ())):
            index = choice.get("index", 0)
            choices.append(self._api.chunk_choice(choice, index not in self._begun_choices))
            self._begun_choices.add(index)
            self._has_chunk = True
        chunk = self._heading | {"choices": choices}
        if self._include_usage:
            chunk["usage"] = None
        return chunk | value

    def _new_template(self, kind: int) -> EventTemplate | None:
        """Build the template for a delta kind. Returns None for a choice's first chunk."""
        if kind in self._template_chunks:
            chunk, timestamp_key = self._template_chunks.pop(kind)
            self._api.put_text(chunk["choices"][0], kind, TEXT_PLACEHOLDER)
            if timestamp_key:
                chunk["choices"][0][timestamp_key] = TIME_PLACEHOLDER
        elif 0 in self._begun_choices:
            bare = output_json(
                self._api.kind, as_output(TEXT_PLACEHOLDER, NO_TOKEN, kind), streamed=True
            )
            if not (chunk := self._bare_chunk(bare))["choices"]:
                return None  # The API cannot represent this kind.
        else:
            return None
        template = self._templates[kind] = template_of(event_of(chunk))
        return template


def _has_output(choice: Object) -> bool:
    """Whether the choice has content, as opposed to only a token id without text."""
    return any(
        value not in ("", {"content": ""}) for key, value in choice.items() if key != "index"
    )
