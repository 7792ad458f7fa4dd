"""Buffers the answer to a non-streaming request and merges it into one output."""

from data_plane.answers.pieces import join_objects, join_tool_calls
from data_plane.contract.deltas import TEXT, as_choice
from data_plane.contract.inference import Sink
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.step_pb2 import End


class UnaryCollector:
    """A sink for one attempt. The client gets nothing before the end, so a retry is always safe."""

    __slots__ = ("_kind", "_origin", "_outputs", "_sink", "_texts", "_token_ids")

    def __init__(self, sink: Sink) -> None:
        self._sink = sink
        self._origin: Origin | None = None
        self._outputs: list[Output] = []
        # The current run of consecutive deltas of one kind.
        self._kind = TEXT
        self._texts: list[str] = []
        self._token_ids: list[int] = []

    def accepted(self, origin: Origin) -> None:
        self._origin = origin

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        if kind != self._kind:
            self._flush_texts()
            self._kind = kind
        self._texts.append(text)
        if token_id >= 0:
            self._token_ids.append(token_id)

    def output(self, output: Output) -> None:
        self._flush_texts()
        self._outputs.append(output)

    def end(self, end: End) -> None:
        if not end.error.code:
            self._flush_texts()
            whole = self._outputs[0] if len(self._outputs) == 1 else _join(self._outputs)
            if not whole.verbatim and end.HasField("usage"):
                whole.usage.CopyFrom(end.usage)
            self._sink.accepted(self._origin or Origin())
            self._sink.output(whole)
        self._sink.end(end)

    def _flush_texts(self) -> None:
        if self._texts:
            choice = as_choice("".join(self._texts), self._token_ids, self._kind)
            self._outputs.append(Output(choices=[choice]))
            self._texts, self._token_ids = [], []


def _join(outputs: list[Output]) -> Output:
    whole = Output()
    pieces: dict[int, list[Choice]] = {}
    for output in outputs:
        whole.MergeFrom(output)
        for choice in output.choices:
            pieces.setdefault(choice.index, []).append(choice)
    whole.raw = b"".join(output.raw for output in outputs)
    del whole.choices[:]
    for index, choices in sorted(pieces.items()):
        joined = whole.choices.add(index=index)
        for choice in choices:
            joined.MergeFrom(choice)
        if len(choices) == 1 and whole.verbatim:
            continue
        if joined.HasField("text"):
            joined.text = "".join(choice.text for choice in choices)
        if joined.HasField("reasoning_content"):
            joined.reasoning_content = "".join(choice.reasoning_content for choice in choices)
        if calls := [choice.tool_calls_json for choice in choices if choice.tool_calls_json]:
            joined.tool_calls_json = join_tool_calls(calls)
        if extras := [choice.message_extra_json for choice in choices if choice.message_extra_json]:
            joined.message_extra_json = join_objects(extras)
    return whole
