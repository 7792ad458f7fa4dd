"""Whether a request's fields let another engine continue its answer."""

from data_plane.sidecar.engines.catalog import SPECS
from data_plane.sidecar.parts.fields import is_on
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format
from data_plane.sidecar.upstream.splice import cannot_resume

_LONGEST_QUOTED_NAME = 100
# Only engines that can continue an answer name their dialect in its hint.
_FIELDS_OF = {x.name: x.requests.fields for x in SPECS.values() if x.continuation.capability}


async def check_fields(
    requests: RequestFormat, first_dialect: str, request: UpstreamRequest
) -> None:
    """Raise Failure for a field that is unsafe on this engine, or on the one that began."""
    body = request.body
    if has_format(body) and body.get("include_reasoning") is False:
        body = body | {"include_reasoning": True}  # vLLM then lets the model write only the JSON.
    # If it is not known what began the answer, any of the engines may have.
    earlier = [_FIELDS_OF[first_dialect]] if first_dialect in _FIELDS_OF else _FIELDS_OF.values()
    for classes in (requests.fields, *earlier):
        if field := classes.unsafe_in(body):
            raise cannot_resume(f"the engine's state for {field} is lost")

    unclassed = [key for key in body if key not in requests.fields and body[key] is not None]
    known = await requests.known_fields(request) if unclassed else {}
    for field in unclassed:
        name = field[:_LONGEST_QUOTED_NAME]
        if known is None:
            raise cannot_resume(f"the engine does not say whether it reads the field {name!r}")
        if field in known and is_on(body[field], off=(known[field],)):
            raise cannot_resume(
                f"it is not known what the engine's field {name!r} does to an answer"
            )
