"""Compaction: the model summarizes a conversation, and later requests send the summary back."""

import time
from collections.abc import Sequence

from data_plane.apis.api import WholeReply
from data_plane.apis.responses.items import Compacted
from data_plane.apis.responses.request import read
from data_plane.apis.responses.writer import new_id, usage_json
from data_plane.apis.translation.api import TranslatedWriter, Translation, request_of, usage_in
from data_plane.apis.translation.conversation import sealed
from data_plane.codec.jsontext import Object, dump
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.response_pb2 import StoredResponse
from tokenplane.v1.step_pb2 import End

_TASK = (
    "Stop here and sum up this conversation for someone who will take it over and has not seen it. "
    "Say what the user asked for, what has been done and found, and what is left to do. "
    "Keep names, paths and numbers exact. Write only the summary."
)
# Settings for the conversation's own answers, which would cut or distort a summary.
_NOT_FOR_A_SUMMARY = ("stream", "stop", "response_format")


def compaction_of(body: Object, previous: StoredResponse | None) -> Translation:
    """Build the request for a summary. It keeps the tools, and so the cached prefix."""
    parsed = read(body, previous, _TASK)
    chat = {key: value for key, value in parsed.chat.items() if key not in _NOT_FOR_A_SUMMARY}
    if "tools" in chat:
        chat["tool_choice"] = "none"
    request = request_of(chat, parsed.session, parsed.ignored)
    return Translation(request, _Writer(parsed.system_prompt))


class _Writer(TranslatedWriter):
    def __init__(self, system: str) -> None:
        self._system = system

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        choices = [choice for output in outputs for choice in output.choices]
        for choice in choices:
            if choice.finish_reason not in ("", "stop"):
                message = f"the summary is incomplete (finish_reason {choice.finish_reason!r})"
                raise Failure(REASON_ENGINE_FAILED, message)
        if not (summary := "".join(choice.text for choice in choices).strip()):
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
