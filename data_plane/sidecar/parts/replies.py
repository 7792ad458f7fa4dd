"""Replies: where an engine puts token ids, usage and finish reasons in its replies and chunks."""

from typing import ClassVar

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.discovery import Part


class ReplyFormat(Part):
    #: The fields that `return_token_ids` adds to a chunk, for the prompt and for the answer. The
    #: first field holds the ids, and any others hold their text.
    prompt_id_fields: ClassVar[tuple[str, ...]] = ("prompt_token_ids",)
    answer_id_fields: ClassVar[tuple[str, ...]] = ("token_ids",)
    #: The choice field that holds each token's timestamp, if there is one.
    timestamp_field: ClassVar[str] = ""
    #: The field of a chat delta that holds the reasoning.
    reasoning_key: ClassVar[str] = "reasoning_content"
    #: The choice field that names the stop string that ended the answer, if there is one.
    stop_string_field: ClassVar[str] = ""

    #: Whether chunks contain `"usage": null` even if usage was not requested.
    null_usage: ClassVar[bool] = False
    #: The kinds of stream that send a separate usage chunk after each choice.
    usage_by_choice: ClassVar[tuple[str, ...]] = ()
    #: The fields that move from each choice's last chunk to the usage chunk if usage is requested.
    moved_to_usage: ClassVar[tuple[str, ...]] = ()
    #: The objects within the usage that contain `reasoning_tokens`. "" is the usage itself.
    reasoning_count_places: ClassVar[tuple[str, ...]] = ()
    #: Whether `reasoning_tokens` includes markers such as <think>.
    counts_reasoning_markers: ClassVar[bool] = False

    #: Whether every complete choice has a finish reason, so that one without it was truncated.
    always_finishes: ClassVar[bool] = False
    #: The finish reasons that mean that the engine failed.
    failed_finishes: ClassVar[tuple[str, ...]] = ()

    def is_only_for_ids(self, choice: Object) -> bool:
        """Whether the engine sent this choice's chunk only because token ids were requested."""
        return False

    def remove_ids(self, chunk: Object, fields: tuple[str, ...]) -> None:
        """Make a chunk look as if these token id fields had not been requested."""
        holders = [
            each for choice in chunk.get("choices") or () for each in self.id_holders(choice)
        ]
        for holder in (chunk, *holders):
            for field in fields:
                holder.pop(field, None)

    def id_holders(self, choice: Object) -> list[Object]:
        """The objects within a chunk's choice that may contain token ids."""
        return [choice]

    def usage_of(self, reply: Object) -> Object | None:
        """The usage in a reply or chunk. All zeros, as Ollama sends them, count as no usage."""
        usage = reply.get("usage")
        return usage if type(usage) is dict and any(usage.values()) else None
