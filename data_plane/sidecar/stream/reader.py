"""Reads the engine's reply to one upstream request, and passes it to the `Answer`.

A stream's events take one of two paths. An event that matches the current `Template` is forwarded
without being parsed. Any other event goes through `_take`, which parses it, removes what the
sidecar added, joins it to the text of an interrupted answer, and may make it the next template.
"""

from copy import deepcopy

from data_plane.codec.jsontext import Object, dump
from data_plane.contract.deltas import REASONING, TEXT
from data_plane.contract.failure import Failure
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.http.errors import ConnectionBroke
from data_plane.sidecar.http.response import Response
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.resume.hint import Hint, cut_prompt_ids, digest_of
from data_plane.sidecar.resume.rewrite import follow_on
from data_plane.sidecar.stream.additions import Additions, index_of
from data_plane.sidecar.stream.answer import Answer
from data_plane.sidecar.stream.template import EVENT_END, Shape, Template, shape_of
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.events import DONE, EventSplitter, data_of
from data_plane.sidecar.upstream.replies import (
    malformed_reply,
    parse,
    parse_any_size,
    raise_if_error,
)
from data_plane.sidecar.upstream.request import UpstreamRequest
from data_plane.sidecar.upstream.splice import Splice, cannot_resume, text_place
from tokenplane.v1.error_pb2 import (
    REASON_BUSY,
    REASON_ENGINE_FAILED,
    REASON_ENGINE_LOST,
    HttpReply,
)

# After 4 templates in a row have matched nothing, build one only from every 32nd chunk.
_MAX_UNUSED_TEMPLATES, _TEMPLATE_RETRY_INTERVAL = 4, 32
# A chunk longer than this may contain the prompt's token ids.
_LONG_CHUNK_BYTES = 1024


class Aborted(Failure):
    """The engine was told to abort the request. It is retried, and the engine is not penalised."""

    def __init__(self) -> None:
        super().__init__(REASON_BUSY, "the engine aborted the answer", http=HttpReply(status=503))


def truncated_stream() -> Failure:
    return Failure(REASON_ENGINE_LOST, "the engine's stream ended before its answer did")


class Reader:
    def __init__(self, dialect: Dialect, answer: Answer, request: UpstreamRequest) -> None:
        self._dialect = dialect
        self._replies, self._upstream = dialect.replies, dialect.upstream
        self._answer = answer
        self._request = request
        self._additions = Additions(dialect.replies, answer, request)
        self._template: Template | None = None
        self._unused_templates = 0
        #: Whether each choice has ended, for those that have begun.
        self._ended: dict[int, bool] = {}
        self._last_to_end = 0
        #: The resume hints that have not been sent yet, by choice.
        self._hints: dict[int, bytes] = {}
        self._usage: Object | None = None

    async def read_unary(self, reply: Response) -> None:
        data = await self._upstream.read(reply)
        self._upstream.progress.note()
        value = await parse_any_size(data)
        raise_if_error(value, data)
        if type(value.get("data" if self._request.kind == "embedding" else "choices")) is not list:
            raise malformed_reply(data)
        self._choices(value)
        if counts := self._replies.usage_of(value):
            self._answer.count(self._request, counts)
        self._answer.unary(self._request, value, len(data))

    async def read_stream(self, reply: Response) -> None:
        try:
            done = await self._read_events(reply)
        except ConnectionBroke:
            if not self._complete():
                raise
            done = False
        if not (done or self._complete()):
            raise truncated_stream()
        if self._replies.always_finishes and not (self._ended and all(self._ended.values())):
            raise truncated_stream()
        self._additions.send_held()
        if self._usage:
            self._answer.count(self._request, self._usage)

    async def _read_events(self, reply: Response) -> bool:
        """Read all events. Return whether the stream ended properly, and was not truncated."""
        attempt, upstream = self._answer.attempt, self._upstream
        splitter = EventSplitter(upstream.settings.max_reply_bytes)
        unsent_ids, fast_template = self._additions.unsent_ids, None
        while data := await self._read_some(reply, fast_template):
            upstream.progress.note()
            for event in splitter.feed(data):
                template = None if unsent_ids else self._template
                if template and template.send(event + EVENT_END, 0, len(event) + len(EVENT_END)):
                    continue
                if await self._take(event):
                    if data_of(event) == DONE:
                        reply.linger()
                    return True
            if attempt.paused:
                await attempt.unpaused()
            fast_template = (
                self._template if splitter.is_between_events and not unsent_ids else None
            )
        rest = splitter.rest.strip()
        if rest.startswith(b"data:") and not rest.endswith((DONE, b"}")):
            return False
        # A generic server may close its stream without sending usage or [DONE].
        return await self._take(rest) or (self._finished() and not self._replies.always_finishes)

    async def _read_some(self, reply: Response, template: Template | None) -> bytes:
        """Wait for data. Meanwhile, the socket's callback forwards events that match `template`."""
        if template is None:
            return await reply.read_some()
        with self._upstream.progress.watching(template):
            return await reply.read_some(template.send)

    def _finished(self) -> bool:
        return sum(self._ended.values()) >= self._request.choices

    def _complete(self) -> bool:
        return self._finished() and (self._usage is not None or not self._answer.wants_usage)

    async def _take(self, event: bytes) -> bool:
        """Parse and forward an event that matches no template. Return whether it is the last."""
        answer, splice, additions = self._answer, self._request.splice, self._additions
        shortened, digest, cut = event, 0, None
        if len(event) > _LONG_CHUNK_BYTES and answer.added_ids and not self._request.on_prompt_ids:
            shortened, digest, cut = cut_prompt_ids(event, self._replies.prompt_id_fields[0])
        if not (data := data_of(shortened)) or data == DONE:
            return bool(data)
        chunk = parse(data)
        raise_if_error(chunk, data)
        begun = len(self._ended)
        choices = self._choices(chunk)
        self._note_usage(chunk)
        if additions.hide_usage(chunk):
            return False
        chunk_ids = [_token_ids(self._replies, choice) for choice in choices]
        if len(self._ended) > begun:  # A choice's first chunk may include the prompt's token ids.
            self._note_prompt(chunk, choices[0], digest, cut)
        hidden_keys = self._hidden_keys(choices)
        if splice is not None and choices:
            await follow_on(
                self._dialect.tokenizer, answer.attempt.model, splice, choices[0], chunk_ids[0]
            )
        if additions.hide_ids(chunk, choices, chunk_ids):
            return False
        ids = additions.with_unsent(choices, chunk_ids)
        template = self._template_of(event, choices, chunk_ids, hidden_keys)
        if splice is not None and choices:
            self._apply_splice(splice, choices[0])
            if self._request.kind != answer.kind:
                _rewrite_as_chat(chunk)
        hints = [self._hints.pop(index_of(each), b"") for each in choices] if self._hints else []
        additions.send(chunk, ids if splice is None or splice.exact else [], hints, template)
        self._template = template or self._template
        return splice is not None and bool(splice.finish)

    def _choices(self, value: Object) -> list[Object]:
        """Validate a chunk's choices, renumber them for the client, and record which ended."""
        choices: list[Object] = value.get("choices") or []
        if type(choices) is not list or any(type(choice) is not dict for choice in choices):
            raise malformed_reply(dump(value))
        for choice in choices:
            index, reason = index_of(choice), choice.get("finish_reason")
            if reason in self._replies.failed_finishes:
                raise Failure(REASON_ENGINE_FAILED, f"the engine gave up on the answer: {reason}")
            if reason == "abort":
                raise Aborted
            if reason:
                self._last_to_end = index
            self._ended[index] = bool(reason) or self._ended.get(index, False)
            if self._request.index:
                choice["index"] = self._request.index + index
            if self._request.prompt_logprobs is not None:
                _prepend_logprobs(choice, self._request.prompt_logprobs)
                self._request.prompt_logprobs = None
        return choices

    def _note_usage(self, chunk: Object) -> None:
        if not (counts := self._replies.usage_of(chunk)):
            return
        self._answer.correct(counts)
        if self._request.kind not in self._replies.usage_by_choice or self._request.choices == 1:
            self._usage = counts
        elif not chunk.get("choices"):
            # This usage belongs to the choice that just ended. Only a prompt's first sample counts
            # the prompt's tokens.
            is_first = self._last_to_end % max(self._answer.attempt.sampling.n, 1) == 0
            self._usage = self._usage or {}
            usage.add(self._usage, deepcopy(counts) if is_first else usage.without_prompt(counts))

    def _note_prompt(
        self, chunk: Object, choice: Object, digest: int, cut: memoryview | None
    ) -> None:
        """Create a new choice's resume hint, or verify a continuation's prompt digest."""
        dialect = self._dialect
        if not dialect.continuation.capability:
            return
        field = dialect.replies.prompt_id_fields[0]
        shown = chunk.get(field) or dialect.replies.id_holders(choice)[0].get(field)
        if type(shown) is list:
            digest = digest_of(shown)
            if self._request.on_prompt_ids:
                self._request.on_prompt_ids(shown)
        if (splice := self._request.splice) is None:
            hint = Hint(dialect.name, digest, self._request.holds_preamble)
            self._hints[index_of(choice)] = hint.encode()
            attempt, is_alone = self._answer.attempt, self._request.choices == 1
            if digest and attempt.start.is_charged and is_alone and not self._answer.joined:
                attempt.count_prompt(bytes(cut).count(b",") + 1 if cut else len(shown or ()))
        elif digest and splice.prompt_digest not in (0, digest):
            raise cannot_resume("the engine tokenized the continuation's prompt differently")

    def _hidden_keys(self, choices: list[Object]) -> list[str]:
        """The fields that repeat the token ids as text, if the sidecar requested the ids."""
        fields = self._replies.answer_id_fields[1:]
        if not (fields and choices and self._answer.added_ids):
            return []
        holder = self._replies.id_holders(choices[0])[0]
        return [field for field in fields if type(holder.get(field)) is str]

    def _template_of(
        self, event: bytes, choices: list[Object], ids: list[list[int]], hidden_keys: list[str]
    ) -> Template | None:
        replies, splice = self._replies, self._request.splice
        if len(choices) != 1 or len(ids[0]) > 1 or (shape := shape_of(choices[0])) is None:
            return None
        if splice is not None and (
            splice.watches(shape.kind == TEXT) or (ids[0] and not splice.exact)
        ):
            return None
        if self._request.holds_preamble and shape.kind != REASONING:
            return None
        if ids[0] and not self._answer.added_ids:
            return None
        timestamp_key = replies.timestamp_field if choices[0].get(replies.timestamp_field) else ""
        if (shape.kind != TEXT or timestamp_key) and not self._answer.attempt.typed_deltas:
            return None
        if self._template is not None and self._template.sent:
            self._unused_templates = 0
        self._unused_templates += 1
        if (
            self._unused_templates > _MAX_UNUSED_TEMPLATES
            and self._unused_templates % _TEMPLATE_RETRY_INTERVAL
        ):
            return None
        id_key = replies.answer_id_fields[0] if ids[0] else ""
        shape = Shape(shape.kind, shape.text_keys, id_key, timestamp_key, hidden_keys)
        return Template.of(event, shape, self._answer.attempt)

    def _apply_splice(self, splice: Splice, choice: Object) -> None:
        """Adjust a continuation's choice so that it joins the text that the client has."""
        logprobs = choice.get("logprobs")
        if type(logprobs) is dict and (offsets := logprobs.get("text_offset")):
            logprobs["text_offset"] = [
                at + len(splice.delivered) if at >= 0 else at  # SGLang sends -1 for every offset.
                for at in offsets
            ]
        if not splice.open:
            return
        holder, key = text_place(choice)
        text = holder.get(key) or ""
        if (ready := splice.pass_on(text, last=bool(choice.get("finish_reason")))) or text:
            holder[key] = ready
        if splice.finish:
            choice["finish_reason"] = splice.finish
            if splice.stop and self._replies.stop_string_field:
                choice[self._replies.stop_string_field] = splice.stop
            self._ended[0] = True
            self._usage = None


def _token_ids(replies: ReplyFormat, choice: Object) -> list[int]:
    ids = replies.id_holders(choice)[0].get(replies.answer_id_fields[0])
    if type(ids) is list and all(type(each) is int and 0 <= each < 1 << 31 for each in ids):
        return ids
    return []


def _prepend_logprobs(choice: Object, earlier: Object) -> None:
    """Both logprobs are in the completions format, with one list per token property."""
    own = choice.get("logprobs") or {}
    choice["logprobs"] = {key: [*column, *(own.get(key) or ())] for key, column in earlier.items()}


def _rewrite_as_chat(chunk: Object) -> None:
    chunk["object"] = "chat.completion.chunk"
    for choice in chunk["choices"]:
        choice.setdefault("delta", {"content": choice.pop("text", "")})
