"""Compaction: the model summarizes a conversation, and later requests send the summary back.

A client asks for it at /v1/responses/compact, or with a `compaction_trigger` as its last item.
"""

from collections.abc import Sequence

from data_plane.access.encryption import Cipher
from data_plane.apis.api import WholeReply
from data_plane.apis.responses.items import DECLARED_TOOLS, Compacted
from data_plane.apis.responses.references import item_id
from data_plane.apis.responses.request import ParsedRequest, read
from data_plane.apis.responses.writer import ResponseWriter
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.messages import Messages
from data_plane.contract.deltas import TEXT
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
_NOT_FOR_A_SUMMARY = ("stop", "response_format")


def has_trigger(body: Object) -> bool:
    match body.get("input"):
        case [*_, {"type": "compaction_trigger"}]:
            return True
    return False


def summary_request(
    body: Object, previous: StoredResponse | None, cipher: Cipher, checkpoint: Checkpoint
) -> ParsedRequest:
    """Build the request for a summary. It keeps the tools, and so the cached prefix."""
    parsed = read(body, previous, cipher, checkpoint, _TASK)
    chat = {key: value for key, value in parsed.chat.items() if key not in _NOT_FOR_A_SUMMARY}
    if "tools" in chat:
        chat["tool_choice"] = "none"
    # The summary replaces the messages of a stored chain.
    chain: Messages = [
        x for x in parsed.chain if isinstance(x, dict) and x["role"] == DECLARED_TOOLS
    ]
    return parsed._replace(chat=chat, chain=chain)


class TriggeredWriter(ResponseWriter):
    """Writes a response whose only output is a compaction item."""

    def __init__(self, parsed: ParsedRequest) -> None:
        super().__init__(parsed)
        self._system_prompt = parsed.system_prompt
        self._summary: list[str] = []
        self._output: list[Object] = []

    def delta(self, text: str, kind: int, timestamp: float) -> bytes:
        if kind == TEXT:
            self._summary.append(text)
        return b""

    def output(self, output: Output) -> bytes:
        if output.HasField("usage"):
            self.usage.CopyFrom(output.usage)
        for choice in output.choices:
            self._summary.append(choice.text)
            self.finish_reason = choice.finish_reason or self.finish_reason
        return b""

    def whole(self, origin: Origin, outputs: Sequence[Output], end: End) -> WholeReply:
        self.model = origin.model
        for output in outputs:
            self.output(output)
        self._compact(end)
        return WholeReply(dump(self.answer()))

    def ending(self, end: End) -> bytes:
        item = self._compact(end)
        events = self._event("output_item.added", output_index=0, item=item)
        events += self._event("output_item.done", output_index=0, item=item)
        return events + self.last_events()

    def _compact(self, end: End) -> Object:
        """Build the compaction item. A truncated summary is an error, since it replaces history."""
        if self.finish_reason not in ("", "stop"):
            message = f"the summary is incomplete (finish_reason {self.finish_reason!r})"
            raise Failure(REASON_ENGINE_FAILED, message)
        if not (summary := "".join(self._summary).strip()):
            raise Failure(REASON_ENGINE_FAILED, "the model wrote no summary")
        if end.HasField("usage"):
            self.usage.CopyFrom(end.usage)
        content = self._cipher.encrypt(dump(Compacted(self._system_prompt, summary)).decode())
        item = {"id": item_id("cmp", self.id, 0), "type": "compaction"}
        self._output = [item | {"encrypted_content": content}]
        return self._output[0]

    def _response(self, status: str) -> Object:
        return super()._response(status) | {"output": self._output}


class CompactionWriter(TriggeredWriter):
    """Writes the reply of /v1/responses/compact."""

    def answer(self) -> Object:
        response = super().answer()
        fields = {key: response[key] for key in ("id", "created_at", "output", "usage")}
        return {"object": "response.compaction"} | fields
