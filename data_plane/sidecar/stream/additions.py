"""Keeping what the sidecar asked for out of the client's sight.

The sidecar asks a stream for token ids and for usage, to resume it and to count it. The engine
then adds fields, adds whole chunks, and moves fields from one chunk to another. All of that is
undone here, so that the client gets the chunks that it would have got from the engine itself.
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
    """For the stream of one upstream request."""

    def __init__(self, replies: ReplyFormat, answer: Answer, request: UpstreamRequest) -> None:
        self._replies = replies
        self._answer = answer
        self._request = request
        #: By choice, the ids of hidden chunks. They go out with the choice's next chunk.
        self.unsent_ids: dict[int, list[int]] = {}
        if request.splice and request.splice.inserted_ids:
            self.unsent_ids[request.index] = list(request.splice.inserted_ids)
        self._held: list[_Held] = []
        self._text_chunks = 0

    def hide_usage(self, chunk: Object) -> bool:
        """Take out usage that the client is not to see here. True if no chunk is left."""
        answer = self._answer
        if not (answer.own_usage or answer.joined):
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
        """Take out the token ids that the client did not ask for. True if no chunk is left."""
        replies, own_ids = self._replies, self._answer.own_ids
        for choice in choices if self._request.hides_reasoning else ():
            _hide_reasoning(choice.get("delta") or {})
        if own_ids and len(choices) == 1 and replies.is_only_for_ids(choices[0]):
            if ids[0]:
                self.unsent_ids.setdefault(index_of(choices[0]), []).extend(ids[0])
            return True
        if own_ids:
            replies.remove_ids(chunk, replies.answer_id_fields)
        if own_ids or self._request.splice is not None:  # A resumed prompt is not the client's.
            replies.remove_ids(chunk, replies.prompt_id_fields)
        return False

    def with_unsent(self, choices: list[Object], ids: list[list[int]]) -> list[list[int]]:
        """Each choice's ids, after those of the hidden chunks that came before it."""
        return [
            self.unsent_ids.pop(index_of(choice), []) + own
            for choice, own in zip(choices, ids, strict=True)
        ]

    def send(
        self, chunk: Object, ids: list[list[int]], hints: list[bytes], template: Template | None
    ) -> None:
        """A choice's last chunk waits for the usage chunk, if that has taken fields from it."""
        waits = self._answer.own_usage and self._replies.moved_to_usage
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
    """As vLLM does it: a delta that has anything else says that its reasoning is null."""
    for key in REASONING_KEYS:
        delta.pop(key, None)
    if delta and "role" not in delta:
        delta["reasoning"] = None


def index_of(choice: Object) -> int:
    return usage.count(choice.get("index"))
