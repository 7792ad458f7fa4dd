"""CORS for --allow-origin. The admin routes reject cross-origin requests regardless."""

import re
from collections.abc import Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from data_plane.contract.failure import StartupError
from data_plane.contract.limits import LIMIT_HEADERS

_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_EXPOSED = (
    *("x-request-id", "request-id", "retry-after"),
    *("x-tokenplane-engine", "x-tokenplane-model", "x-tokenplane-weights-version"),
    *("x-tokenplane-ignored", "x-should-retry", *LIMIT_HEADERS),
)


def with_cors(app: ASGIApp, allowed: Iterable[str]) -> ASGIApp:
    """Wrap `app` in CORS middleware if any origin is allowed. Raises StartupError."""
    if not (origins := origins_of(allowed)):
        return app
    return CORSMiddleware(
        app, origins, ("GET", "POST", "DELETE"), allow_headers=("*",), expose_headers=_EXPOSED
    )


def origins_of(allowed: Iterable[str]) -> list[str]:
    return [_origin(each) for given in allowed for each in given.split(",")]


def _origin(given: str) -> str:
    """Normalize an origin to the form that a browser sends."""
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise StartupError(f"--allow-origin: write {given!r} as https://HOST[:PORT], or as *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)
