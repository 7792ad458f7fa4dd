"""Whether a request is let in: its form, and the limit of the replica."""

from control_plane.fleet.registry import Pool, Registry
from control_plane.settings import ControlSettings
from control_plane.teams.quota import lately
from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.answers.transcript import Transcript
from data_plane.codec.messages import check_json_messages
from data_plane.contract.failure import Failure
from data_plane.contract.requests import choice_count
from data_plane.contract.response_ids import is_signed_with
from data_plane.contract.responses import no_such_response
from tokenplane.v1.error_pb2 import REASON_CANNOT_RESUME, REASON_OVER_LIMIT
from tokenplane.v1.request_pb2 import Request


class Admission:
    """Counts each admitted request until it leaves."""

    def __init__(self) -> None:
        self._total = 0
        self._usual_seconds = 0.0

    def is_full(self, settings: ControlSettings) -> bool:
        return self._total >= settings.max_concurrency

    def enter(self, settings: ControlSettings) -> None:
        if self.is_full(settings):
            why = f"too many requests: the router has {self._total} at once (--max-concurrency)"
            raise Failure(REASON_OVER_LIMIT, why, retry_after=self._usual_seconds / self._total)
        self._total += 1

    def leave(self, seconds: float | None) -> None:
        """`seconds` is how long the request took, if it ended well."""
        self._total -= 1
        if seconds is not None:
            self._usual_seconds = lately(self._usual_seconds, seconds)


def check_form(request: Request, settings: ControlSettings) -> str:
    """Refuse what no engine could take, and give the name of the model asked for."""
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
    model: str = body.model
    return model


def check_state(request: Request, caller: Caller, registry: Registry) -> str:
    """Refuse a response on an engine unless it is known to be the caller's. Return the model."""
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


def check_truncation(keep: int, pool: Pool) -> None:
    if keep:
        limits = pool.context_limits
        if limits and 0 not in limits and keep > max(limits):
            raise Failure.invalid(
                f"truncate_prompt_tokens is {keep}, above the model's limit of {max(limits)}; "
                "-1 means that limit",
                "truncate_prompt_tokens",
            )


def check_resumption(transcript: Transcript, settings: ControlSettings) -> None:
    """For an answer that a facade or a gRPC client brings from another replica."""
    if transcript.begun and not settings.resume:
        raise Failure(REASON_CANNOT_RESUME, "the answer was cut off, and resumption is off")
