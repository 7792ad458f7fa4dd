"""Checks that a request's fields allow its answer to be continued (see `parts/fields.py`)."""

from data_plane.sidecar.engines.catalog import SPECS
from data_plane.sidecar.parts.fields import is_on
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format
from data_plane.sidecar.upstream.splice import cannot_resume

_MAX_QUOTED_CHARS = 100
# Only engines that can continue an answer name their dialect in its hint.
_FIELDS_OF = {x.name: x.requests.fields for x in SPECS.values() if x.continuation.capability}


async def check_fields(
    requests: RequestFormat, first_dialect: str, request: UpstreamRequest
) -> None:
    """Raise Failure if a field is unsafe on this engine, or on the one that began the answer."""
    body = request.body
    if has_format(body) and body.get("include_reasoning") is False:
        body = body | {"include_reasoning": True}  # vLLM then generates only the JSON.
    # If the first engine's dialect is unknown, check against all of them.
    earlier = [_FIELDS_OF[first_dialect]] if first_dialect in _FIELDS_OF else _FIELDS_OF.values()
    for classes in (requests.fields, *earlier):
        if field := classes.unsafe_in(body):
            raise cannot_resume(f"the engine's state for {field} is lost")

    unclassified = [key for key in body if key not in requests.fields and body[key] is not None]
    known = await requests.known_fields(request) if unclassified else {}
    for field in unclassified:
        name = field[:_MAX_QUOTED_CHARS]
        if known is None:
            raise cannot_resume(f"the engine does not report whether it reads the field {name!r}")
        if field in known and is_on(body[field], off=(known[field],)):
            raise cannot_resume(
                f"it is not known what the engine's field {name!r} does to an answer"
            )
