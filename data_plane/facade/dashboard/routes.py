"""Serves the dashboard's static files."""

from importlib import resources

from fastapi import APIRouter, HTTPException
from fastapi.responses import RedirectResponse, Response

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Trusted Types disables innerHTML, so names and answers can only be rendered as text.
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def router() -> APIRouter:
    routes = APIRouter(tags=["Dashboard"])
    folder = resources.files("data_plane.facade.dashboard") / "static"
    files = {file.name: file.read_bytes() for file in folder.iterdir()}

    @routes.get("/dashboard/{name}", include_in_schema=False)
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return Response(files[name], headers=_HEADERS, media_type=_TYPES[name.rpartition(".")[2]])

    @routes.get("/dashboard", response_class=Response)
    async def dashboard() -> Response:
        """A live view of the fleet in a browser."""
        return await asset("index.html")

    @routes.get("/", include_in_schema=False)
    async def home() -> Response:
        return RedirectResponse("dashboard")  # Relative, to work under a proxy's path prefix.

    return routes
