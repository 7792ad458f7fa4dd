"""Fitting an output limit to the context of an HTTP engine."""

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.contract.overflow import is_output_limit_too_large, sizes_in
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.parts.requests import RequestFormat

#: The field with the output limit, on each relayed route whose limit is clamped.
RELAYED_LIMIT_FIELDS = {"/v1/messages": "max_tokens", "/v1/responses": "max_output_tokens"}


def clamp_chat_limit(requests: RequestFormat, model: str, body: Object) -> None:
    """Lower a limit that exceeds the whole context, before the engine can refuse it.

    Coding agents send such a limit on every turn. `data_plane/sdk/relaxing.py` handles a limit
    that only the prompt makes too large, which most engines clamp by themselves.
    """
    context = requests.discovery.context_limit(model)
    for key in requests.limit_keys:
        if type(limit := body.get(key)) is int and 1 < context <= limit:
            if requests.checks_total_tokens:
                del body[key]
            else:
                body[key] = context - 1


def lower_relayed_limit(attempt: Attempt, tried: int | None, failure: Failure) -> int | None:
    """The output limit to retry with after a rejection, or None to give up.

    `tried` is the limit of the previous retry, if any. The Messages API requires a limit, so it
    cannot be dropped, and is computed from the sizes in the engine's error instead.
    """
    relay = attempt.request.relay
    if relay.path not in RELAYED_LIMIT_FIELDS or not is_output_limit_too_large(failure):
        return None
    prompt, context = sizes_in(failure.message)
    limit = max(context - prompt - 1, 1)  # Some engines refuse a total that equals the context.
    return limit if context and limit < (tried or relay.max_tokens) else None
