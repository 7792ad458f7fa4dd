"""Hides from the client what the sidecar added to a streaming request.

The sidecar requests token ids and usage, so that it can continue and count the answer. In response
the engine adds fields, adds whole chunks, and moves fields between chunks. This module undoes all
of that, so the client gets the same chunks as it would from the engine directly.
"""

from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.codec.outputs import REASONING_KEYS
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.stream.answer import Answer
from data_plane.sidecar.stream.template import Template
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.request import UpstreamRequest

# SGLang sends gpt-oss's preamble in one chunk, and its tool parser repeats it before the call.
_PREAMBLE_CHUNKS = 2


class _Held(NamedTuple):
    chunk: Object
    ids: list[list[int]]
    hints: list[bytes]


class Additions:
    """Filters the stream of one upstream request."""

    def __init__(self, replies: ReplyFormat, answer: Answer, request: UpstreamRequest) -> None:
        self._replies = replies
        self._answer = answer
        self._request = request
        #: By choice, the token ids of dropped chunks. They are sent with the choice's next chunk.
        self.unsent_ids: dict[int, list[int]] = {}
        if request.splice and request.splice.inserted_ids:
            self.unsent_ids[request.index] = list(request.splice.inserted_ids)
        self._held: list[_Held] = []
        self._text_chunks = 0

    def hide_usage(self, chunk: Object) -> bool:
        """Remove usage that the client must not see in this chunk. True if the chunk is dropped."""
        answer = self._answer
        if not (answer.added_usage or answer.joined):
            return False
        if chunk.get("usage") and not chunk.get("choices"):
            moved = {key: chunk[key] for key in self._replies.moved_to_usage if key in chunk}
            answer.keep_for_usage_chunk(moved)
            self.send_held(moved)
            return True
        if self._replies.null_usage and "usage" in chunk:
            chunk["usage"] = None
        else:
            chunk.pop("usage", None)
        return False

    def hide_ids(self, chunk: Object, choices: list[Object], ids: list[list[int]]) -> bool:
        """Remove token ids that the client did not request. True if the chunk is dropped."""
        replies, added_ids = self._replies, self._answer.added_ids
        for choice in choices if self._request.hides_reasoning else ():
            _hide_reasoning(choice.get("delta") or {})
        if added_ids and len(choices) == 1 and replies.is_only_for_ids(choices[0]):
            if ids[0]:
                self.unsent_ids.setdefault(index_of(choices[0]), []).extend(ids[0])
            return True
        if added_ids:
            replies.remove_ids(chunk, replies.answer_id_fields)
        # A continuation's prompt differs from the client's, so its ids are always removed.
        if added_ids or self._request.splice is not None:
            replies.remove_ids(chunk, replies.prompt_id_fields)
        return False

    def with_unsent(self, choices: list[Object], ids: list[list[int]]) -> list[list[int]]:
        """Each choice's token ids, preceded by those of its dropped chunks."""
        return [
            self.unsent_ids.pop(index_of(choice), []) + own
            for choice, own in zip(choices, ids, strict=True)
        ]

    def send(
        self, chunk: Object, ids: list[list[int]], hints: list[bytes], template: Template | None
    ) -> None:
        """Send a chunk, or hold it back if it may be a preamble or still needs fields restored.

        A choice's last chunk waits for the usage chunk if the engine moved fields from it to there.
        """
        waits = self._answer.added_usage and self._replies.moved_to_usage
        is_last = any(choice.get("finish_reason") for choice in chunk.get("choices") or ())
        if self._may_be_preamble(chunk, is_last) or (waits and is_last):
            self._held.append(_Held(chunk, ids, hints))
        else:
            self._answer.chunk(chunk, ids, template, hints)

    def _may_be_preamble(self, chunk: Object, is_last: bool) -> bool:
        if not self._request.holds_preamble:
            return False
        self._text_chunks += _has_text(chunk)
        if is_last or self._text_chunks > _PREAMBLE_CHUNKS:
            self._request.holds_preamble = False
            self.send_held()
            return False
        return self._text_chunks > 0

    def send_held(self, moved: Object | None = None) -> None:
        held, self._held = self._held, []
        for chunk, ids, hints in held:
            self._answer.chunk(chunk | (moved or {}), ids, hints=hints)


def _has_text(chunk: Object) -> bool:
    return any((choice.get("delta") or {}).get("content") for choice in chunk.get("choices") or ())


def _hide_reasoning(delta: Object) -> None:
    """Remove the reasoning as vLLM does, which leaves `"reasoning": null` in a non-empty delta."""
    for key in REASONING_KEYS:
        delta.pop(key, None)
    if delta and "role" not in delta:
        delta["reasoning"] = None


def index_of(choice: Object) -> int:
    return usage.uint32_or_zero(choice.get("index"))
