"""Serves Swagger UI at /docs from its Python package, so that the page needs no CDN."""

from importlib.util import find_spec
from pathlib import Path

from fastapi import APIRouter, HTTPException
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import FileResponse, Response

_SCRIPT, _STYLE, _ICON = "swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"


def swagger_routes() -> APIRouter:
    routes = APIRouter(include_in_schema=False)

    @routes.get("/docs")
    async def page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title="Tokenplane's API",
            swagger_js_url=f"docs/{_SCRIPT}",
            swagger_css_url=f"docs/{_STYLE}",
            swagger_favicon_url=f"docs/{_ICON}",
            swagger_ui_parameters={"validatorUrl": None},
        )

    @routes.get("/docs/{name}")
    async def asset(name: str) -> Response:
        # Locate the package without importing it, which would load a template engine.
        package = find_spec("swagger_ui")
        if name not in (_SCRIPT, _STYLE, _ICON) or not (package and package.origin):
            raise HTTPException(404)
        return FileResponse(Path(package.origin).with_name("static") / name)

    return routes
