"""Assembles one attempt's output from the replies to one or more upstream requests.

Only the usage is summed here. Chunks keep their own ids and unary replies are sent separately, and
the control plane merges them into one answer (`data_plane/answers`).
"""

from collections.abc import Sequence

from data_plane.codec.jsontext import Object, dump
from data_plane.codec.outputs import decode_output, decode_usage
from data_plane.codec.requests import Kind
from data_plane.contract.requests import wants_usage
from data_plane.runtime.large import off_loop_if_large
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.stream.shared_cache import without_cache_hits
from data_plane.sidecar.stream.template import Template
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.output_pb2 import Output

_HEAD_KEYS = ("id", "object", "created", "model", "system_fingerprint")


class Answer:
    def __init__(self, attempt: Attempt, kind: Kind, joined: bool, added: Sequence[str]) -> None:
        self.attempt = attempt
        self.kind = kind
        #: Whether the answer has several requests or is a continuation. If not, it is unmodified.
        self.joined = joined
        #: Whether the sidecar, not the client, requested token ids. They are then hidden.
        self.added_ids = "return_token_ids" in added
        #: Whether the sidecar, not the client, requested usage.
        self.added_usage = "stream_options" in added
        self.wants_usage = wants_usage(attempt.request)
        #: For a decode leg, the prefill engine's cache hits. They replace the decode engine's
        #: count, which includes the transferred KV.
        self.cached_tokens: int | None = None
        self._head: Object = {}
        self._usage: Object = {}
        self._beside_usage: Object = {}
        #: Each unary reply and its size in bytes, by request index.
        self._replies: dict[int, tuple[Object, int]] = {}

    def chunk(
        self,
        chunk: Object,
        ids: Sequence[list[int]] = (),
        template: Template | None = None,
        hints: Sequence[bytes] = (),
    ) -> None:
        """Send a chunk. `ids` and `hints` have one entry for each of its choices."""
        if self.joined and not self._head:
            self._head = {key: chunk[key] for key in _HEAD_KEYS if key in chunk}
        output = decode_output(self.kind, self._for_client(chunk), streamed=True)
        for choice, token_ids in zip(output.choices, ids, strict=False):
            choice.token_ids.extend(token_ids)
        for choice, hint in zip(output.choices, hints, strict=False):
            choice.resume_hint = hint
        if template:
            output.template, output.template_kind = True, template.kind
            output.timestamp_key = template.timestamp_key
        self.attempt.output(output)

    def unary(self, request: UpstreamRequest, reply: Object, size: int) -> None:
        """Store the reply to a non-streaming request, for `end` to send."""
        self._replies[request.index] = reply, size

    def count(self, request: UpstreamRequest, counts: Object) -> None:
        """Record a request's final usage."""
        if self.joined:
            usage.add(self._usage, usage.share_of(request, counts))
        else:
            self._usage = counts

    def finish(self, request: UpstreamRequest, text: str, reason: str) -> None:
        """Send the last chunk of a choice that needs no further generation."""
        content: Object = {"delta": {"content": text}} if self.kind == "chat" else {"text": text}
        choice = {"index": request.index} | content | {"finish_reason": reason}
        self.chunk(self._new_chunk() | {"choices": [choice]})

    def keep_for_usage_chunk(self, fields: Object) -> None:
        """Store other fields of the engine's usage chunk, to repeat in the combined one."""
        self._beside_usage = fields

    def correct(self, counts: Object) -> None:
        if self.cached_tokens is not None:
            usage.set_cached_tokens(counts, self.cached_tokens)

    async def end(self) -> None:
        """Send the unary replies or the combined usage, once all requests have finished."""
        if self._usage:
            self.correct(self._usage)
            reported = self.attempt.ending.usage
            reported.CopyFrom(decode_usage(self._for_client({"usage": self._usage})["usage"]))
            if cached := usage.cached_tokens(self._usage):
                reported.cached_tokens = cached
        if self._replies:
            await self._send_replies()
        elif self.joined and self.wants_usage and self._usage:
            self.chunk(
                self._new_chunk() | {"choices": [], "usage": self._usage} | self._beside_usage
            )

    async def _send_replies(self) -> None:
        """Send the first choice's reply last, since later replies win when fields are merged."""
        indexes = sorted(self._replies, reverse=True)
        for index in indexes:
            reply, size = self._replies.pop(index)
            if index != indexes[-1]:
                reply.pop("usage", None)
            elif self._usage:
                reply["usage"] = self._usage
            as_json = self.attempt.request.wants_json and len(indexes) == 1
            self.attempt.output(await off_loop_if_large(size, self._output_of, reply, as_json))

    def _output_of(self, reply: Object, as_json: bool) -> Output:
        reply = self._for_client(reply)
        if as_json:
            return Output(verbatim=True, extra_json=dump(reply).decode())
        return decode_output(self.kind, reply, streamed=False)

    def _for_client(self, reply: Object) -> Object:
        return without_cache_hits(reply) if self.attempt.ending.cache_hits_hidden else reply

    def _new_chunk(self) -> Object:
        if self._head:
            return dict(self._head)
        # Only a continuation gets here. The control plane restores its original id and time.
        kind = "chat.completion.chunk" if self.kind == "chat" else "text_completion"
        return {"id": "resumed", "object": kind, "created": 0, "model": self.attempt.model}
