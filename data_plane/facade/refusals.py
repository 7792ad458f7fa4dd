"""Converts a Failure into a complete HTTP error response."""

from starlette.responses import Response
from starlette.types import Scope

from data_plane.apis.catalog import errors_at
from data_plane.contract.failure import Failure
from data_plane.facade.headers import error_headers, header_safe, is_anthropics
from data_plane.facade.incoming import headers_of


def error_response(failure: Failure, scope: Scope) -> Response:
    path = scope["path"]
    if path.startswith("/v1/models") and is_anthropics(headers_of(scope)):
        path = "/v1/messages"
    status, body, content_type = errors_at(path).error_reply(failure)
    response = Response(body, status, media_type=header_safe(content_type).decode())
    response.raw_headers += error_headers(status, failure)
    if b"expect" in headers_of(scope):
        # The client may skip the body, and its next request would be read as that body.
        response.raw_headers.append((b"connection", b"close"))
    return response
