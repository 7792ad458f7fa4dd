"""SGLang's native route, /generate: adapter selection, and running it as one leg of a hand-off."""

from collections.abc import Callable
from typing import Any

import msgspec

from data_plane.codec.jsontext import Object, dump, load_object
from data_plane.runtime.large import off_loop_if_large
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.handoff.concurrent import Concurrent
from data_plane.sidecar.handoff.fields import drop_hand_off_fields
from data_plane.sidecar.stream.relay import pass_reply
from data_plane.sidecar.upstream.replies import parse
from data_plane.sidecar.upstream.request import UpstreamRequest, headers_of, prefer_client_rank
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import ROLE_PREFILL


async def select_adapter(attempt: Attempt, adapter: str) -> None:
    """/generate ignores `model`, and answers from the base model unless it gets `lora_path`."""

    def with_adapter(data: bytes) -> bytes:
        return dump(load_object(data) | {"lora_path": adapter})

    relayed = attempt.request.relay
    relayed.body = await off_loop_if_large(len(data := relayed.body), with_adapter, data)


async def generate_with_hand_off(connector: Concurrent, attempt: Attempt, leg: Leg) -> None:
    relayed, rank_field = attempt.request.relay, connector.requests.rank_field
    data = relayed.body
    body = await off_loop_if_large(len(data), load_object, data)
    drop_hand_off_fields(body)
    if relayed.cache_salt:
        body["cache_salt"] = relayed.cache_salt
    request = UpstreamRequest(
        "completion", body, headers_of(attempt), len(data), native_path=relayed.path
    )
    prefer_client_rank(attempt, request, rank_field)
    wants_logprobs = bool(body.get("return_logprob"))

    if leg.role == ROLE_PREFILL:
        replies = await connector.prefill_replies(request, leg)
        if wants_logprobs:
            attempt.ending.ticket = dump(_prompt_logprobs(replies))
        return
    async with (
        connector.decode(attempt, request, leg, None),
        connector.upstream.send(request, request.body, leg=True) as reply,
    ):
        ticket = await attempt.ticket() if wants_logprobs else b""
        amend = _logprobs_merger(parse(ticket)) if ticket else None
        await pass_reply(connector.upstream, attempt, reply, amend=amend)


def _prompt_logprobs(replies: list[Object]) -> Object:
    """The prompt logprobs, which only the prefill engine computes, by index in the batch."""
    found: Object = {}
    for position, reply in enumerate(replies):
        if type(meta_info := reply.get("meta_info")) is dict:
            own = {
                key: value for key, value in meta_info.items() if key.startswith("input_") and value
            }
            found.setdefault(str(uint32_or_zero(reply.get("index", position))), own)
    return found


def _logprobs_merger(logprobs: Object) -> Callable[[bytes], bytes]:
    def amend(data: bytes) -> bytes:
        try:
            value: Any = msgspec.json.decode(data)
            for position, reply in enumerate(value if type(value) is list else [value]):
                reply["meta_info"] |= logprobs.get(str(reply.get("index", position)), {})
        except (msgspec.DecodeError, AttributeError, LookupError, TypeError):
            return data  # [DONE], or an error.
        return dump(value)

    return amend
