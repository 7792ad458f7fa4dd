"""Validation of a request. Each check raises Failure with the error for the client."""

from control_plane.admission.facts import RequestFacts
from control_plane.fleet.registry import Pool, Registry
from control_plane.settings import ControlSettings
from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.codec.messages import check_json_messages
from data_plane.contract.failure import Failure
from data_plane.contract.requests import choice_count
from data_plane.contract.response_ids import is_signed_with
from data_plane.contract.responses import no_such_response
from tokenplane.v1.request_pb2 import Request


def check_form(request: Request, settings: ControlSettings) -> None:
    """Refuse a request that no engine could serve."""
    kind = request.WhichOneof("body")
    if kind is None:
        raise Failure.invalid("the request has no body")
    if not (request.request_id + request.traceparent + request.tracestate).isprintable():
        raise Failure.invalid("the request id or trace context has a control character")
    if request.HasField("json_messages"):
        check_json_messages(request)
    body = getattr(request, kind)
    if kind in ("chat", "completion"):
        choices = choice_count(request)
        if choices > settings.max_choices:
            raise Failure.invalid(
                f"the request asks for {choices} choices; the limit is {settings.max_choices}", "n"
            )
        if body.HasField("resume"):
            if any(each.index >= choices for each in body.resume.choices):
                raise Failure.invalid("resume names a choice that the request lacks", "resume")
            if not request.stream:
                raise Failure.invalid("only a streamed call can be resumed", "resume")


def check_state(request: Request, caller: Caller, registry: Registry) -> str:
    """Refuse access to an engine's stored response unless the caller owns it. Returns the model."""
    relay = request.relay
    holder = registry.holder(relay.state_key)
    is_shared = bool(holder.engine_name) and not holder.owner and not relay.method
    is_own = holder.owner == caller.owner or is_signed_with(relay.state_key, relay.id_key)
    if not (caller is ANONYMOUS or is_own or is_shared):
        raise no_such_response(relay.state_key, "" if relay.method else "previous_response_id")
    if not relay.method:
        return relay.model
    if not (models := registry.models_holding(relay.state_key)):
        raise no_such_response(relay.state_key)
    return models[0]


def check_truncation(facts: RequestFacts, pool: Pool) -> None:
    if keep := facts.truncate_prompt_tokens:
        limits = pool.context_limits
        if limits and 0 not in limits and keep > max(limits):
            raise Failure.invalid(
                f"truncate_prompt_tokens is {keep}, above the model's limit of {max(limits)}; "
                "-1 means that limit",
                "truncate_prompt_tokens",
            )
