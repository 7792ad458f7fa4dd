"""OpenAPI descriptions of the raw ASGI routes, which FastAPI cannot introspect."""

from data_plane.apis.api import Api
from data_plane.apis.catalog import APIS
from data_plane.apis.multipart import FORM
from data_plane.codec.jsontext import Object
from data_plane.contract.steering import STEERING
from data_plane.facade.gateway.examples import QUESTION

_PASSED_ON = "Unknown fields reach the engine as they were sent."
_TRANSLATED = "Translated into a chat request, or relayed if chat cannot express a field."
_HEADERS = {"x-request-id": "The request's id in logs, at the engine and in the response."} | {
    name: steering.description for name, steering in STEERING.items()
}
_FORM_FIELDS = {"file": {"type": "string", "format": "binary"}, "model": {"type": "string"}}
_FORM_SCHEMA = {"type": "object", "properties": _FORM_FIELDS, "required": ["file"]}
_FORM_BODY = {"requestBody": {"required": True, "content": {FORM: {"schema": _FORM_SCHEMA}}}}
_RESPONSES = {
    "200": {
        "description": "The answer: JSON, or server-sent events if `stream` is true.",
        "content": {"application/json": {}, "text/event-stream": {}},
    },
    "default": {
        "description": "An error in the shape of the route's API, or the engine's own.",
        "content": {"application/json": {}},
    },
}


def json_body(schema: Object, example: Object) -> Object:
    content = {"application/json": {"schema": schema or {"type": "object"}, "example": example}}
    return {"requestBody": {"required": True, "content": content}}


def complete(document: Object) -> Object:
    """Add the inference routes and the bearer security scheme to FastAPI's document."""
    paths = {path: {"post": _operation(api)} for path, api in APIS.items()}
    document["paths"] = paths | document["paths"]
    scheme = {"type": "http", "scheme": "bearer", "description": "An API key or the admin secret"}
    document.setdefault("components", {})["securitySchemes"] = {"secret": scheme}
    document["security"] = [{"secret": []}, {}]
    return document


def _operation(api: Api) -> Object:
    return {
        "tags": [api.tag],
        "summary": api.summary,
        "description": _TRANSLATED if api.is_translated else _PASSED_ON,
        "operationId": api.path.strip("/").replace("/", "_"),
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in _HEADERS.items()
        ],
        **(_FORM_BODY if api.is_form({b"content-type": FORM.encode()}) else _json_body_of(api)),
        "responses": _RESPONSES,
    }


def _json_body_of(api: Api) -> Object:
    return json_body(api.schema(), {"model": "default"} | api.example(QUESTION))
