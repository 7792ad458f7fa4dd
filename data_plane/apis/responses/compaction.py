"""Compacting a conversation: the model sums it up, and a later request brings the summary back."""

import time
from collections.abc import Sequence

from data_plane.apis.api import WholeReply
from data_plane.apis.responses.items import Compacted
from data_plane.apis.responses.request import Asked
from data_plane.apis.responses.writer import new_id, usage_json
from data_plane.apis.translation.api import TranslatedWriter, Translation, request_of, usage_in
from data_plane.apis.translation.conversation import sealed
from data_plane.codec.jsontext import dump
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.step_pb2 import End

_TASK = (
    "Stop here and sum up this conversation for someone who will take it over and has not seen it. "
    "Say what the user asked for, what has been done and found, and what is left to do. "
    "Keep names, paths and numbers exact. Write only the summary."
)


def compaction_of(asked: Asked) -> Translation:
    """The tools stay in the prompt, so that its beginning is still found in the cache."""
    chat = {key: value for key, value in asked.chat.items() if key != "stream"}
    chat["messages"] = [*chat["messages"], {"role": "user", "content": _TASK}]
    if "tools" in chat:
        chat["tool_choice"] = "none"
    return Translation(request_of(chat, asked.session), _Writer(asked.conversation.opening))


class _Writer(TranslatedWriter):
    def __init__(self, system: str) -> None:
        self._system = system

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        summary = "".join(choice.text for output in outputs for choice in output.choices).strip()
        if not summary:
            raise Failure(REASON_ENGINE_FAILED, "the model wrote no summary")
        content = sealed(dump(Compacted(self._system, summary)).decode())
        item = {"id": new_id("cmp"), "type": "compaction", "encrypted_content": content}
        body = {
            "id": new_id("resp"),
            "object": "response.compaction",
            "created_at": int(time.time()),
        }
        return WholeReply(
            dump(body | {"output": [item], "usage": usage_json(usage_in(outputs, end))})
        )
