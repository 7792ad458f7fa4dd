"""Answers a unary request from a stream, so that the answer can be interrupted and continued.

The engine's chunks are spelled for a stream. They are reduced to the fields that a unary reply has
too, and the facade completes those as it does for an SDK engine.
"""

import msgspec

from data_plane.answers.unary import UnaryCollector
from data_plane.contract.inference import ClientSink
from data_plane.contract.requests import generation_of
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# Engines refuse these fields in a stream, or answer them differently there.
_UNARY_ONLY = frozenset(
    (
        *("prompt_logprobs", "best_of", "use_beam_search", "modalities", "audio", "functions"),
        *("return_token_ids", "return_tokens", "return_hidden_states", "return_routed_experts"),
        *("return_meta_info", "return_prompt_token_ids", "stream", "stream_options"),
    )
)
# The fields beside the choices that mean the same in a chunk and in a whole reply.
_KEPT = ("system_fingerprint", "service_tier", "timings")
_read_object = msgspec.json.Decoder(dict[str, object]).decode


def can_be_streamed(request: Request) -> bool:
    """Whether a unary request's streamed answer has all that its unary answer would."""
    if request.WhichOneof("body") not in ("chat", "completion") or request.count_tokens:
        return False
    body = generation_of(request)
    if request.completion.echo or body.HasField("resume"):
        return False
    return not any(value for key, value in _object(body.extra_json).items() if key in _UNARY_ONLY)


class WholeAnswer:
    """A sink that passes the answer on at its end, as one output."""

    def __init__(self, client: ClientSink) -> None:
        self._client = client
        self.clear()

    def clear(self) -> None:
        """Discard what has been collected."""
        self._reply = _Reply(self._client)
        self._collector = UnaryCollector(self._reply)

    def queued(self, is_queued: bool) -> None:
        self._client.queued(is_queued)

    def accepted(self, origin: Origin) -> None:
        self._collector.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._collector.delta(text, token_id, kind, timestamp)

    def output(self, output: Output) -> None:
        bare = Output(choices=output.choices)  # A copy, which keeps no frame in memory.
        if output.id:
            bare.id, bare.created = output.id, output.created
        if output.usage.total_tokens:
            bare.usage.CopyFrom(output.usage)
        if output.verbatim:
            extras = {key: x for key, x in _object(output.extra_json).items() if key in _KEPT}
            bare.extra_json = _text(extras)
            for choice in bare.choices:
                self._remove_stream_spelling(choice)
        else:
            bare.extra_json = output.extra_json
        self._collector.output(bare)

    def end(self, end: End) -> None:
        self._collector.end(end)

    def _remove_stream_spelling(self, choice: Choice) -> None:
        choice.ClearField("spelling")
        choice.ClearField("message_spelling")
        choice.ClearField("resume_hint")
        choice.extra_json = _text(_object(choice.extra_json))
        message = _object(choice.message_extra_json)
        if choice.reasoning_content:
            self._reply.reasoning_keys.add("reasoning_content")
        if isinstance(reasoning := message.pop("reasoning", None), str) and reasoning:
            self._reply.reasoning_keys.add("reasoning")
            choice.reasoning_content = reasoning
        choice.message_extra_json = _text(message)


class _Reply:
    """Passes the joined answer on, with its reasoning under the keys that the engine has used."""

    def __init__(self, client: ClientSink) -> None:
        self.accepted, self.delta, self.end = client.accepted, client.delta, client.end
        self.reasoning_keys: set[str] = set()
        self._client = client

    def output(self, output: Output) -> None:
        for choice in output.choices:
            if choice.tool_calls_json and not choice.text:
                choice.ClearField("text")
            if choice.reasoning_content and "reasoning" in self.reasoning_keys:
                message = _object(choice.message_extra_json)
                choice.message_extra_json = _text(message | {"reasoning": choice.reasoning_content})
                if "reasoning_content" not in self.reasoning_keys:
                    choice.ClearField("reasoning_content")
        self._client.output(output)


def _object(text: str) -> dict[str, object]:
    try:
        return _read_object(text) if text else {}
    except (msgspec.DecodeError, RecursionError):
        return {}


def _text(value: dict[str, object]) -> str:
    """The JSON of the fields that are not null, or "" if there are none."""
    value = {key: each for key, each in value.items() if each is not None}
    return msgspec.json.encode(value).decode() if value else ""
