"""What the OpenAPI page says of the raw ASGI routes, which FastAPI cannot see into."""

from data_plane.codec.jsontext import Object
from data_plane.codec.requests import request_schema
from data_plane.facade.inference import KINDS

_QUESTION = "What is the capital of France?"
_MESSAGES = [{"role": "user", "content": _QUESTION}]
# Each path's summary, and an example of its body.
_ROUTES: dict[str, tuple[str, Object]] = {
    "/v1/chat/completions": ("Chat", {"messages": _MESSAGES, "max_tokens": 32, "stream": False}),
    "/v1/completions": ("Complete", {"prompt": "The capital of France is", "max_tokens": 16}),
    "/v1/embeddings": ("Embed", {"input": _QUESTION}),
    "/v1/responses": ("OpenAI's Responses API", {"input": _QUESTION}),
    "/v1/messages": ("Anthropic's Messages API", {"messages": _MESSAGES, "max_tokens": 32}),
    "/v1/messages/count_tokens": ("Count the tokens of a message", {"messages": _MESSAGES}),
    "/v1/rerank": ("Rank documents", {"query": _QUESTION, "documents": ["Paris", "Rome"]}),
    "/tokenize": ("Tokenize", {"prompt": _QUESTION}),
    "/generate": ("SGLang's native API", {"text": _QUESTION}),
}
_RELAYED = {"type": "object", "properties": {"model": {"type": "string"}}}
_HEADERS = {
    "x-request-id": "Names the request in logs, at the engine and in the reply.",
    "x-session-id": "Requests with one id stay on one engine under the session policy.",
    "x-priority": "low, normal or high. It can lower the class of the key, never raise it.",
    "x-request-timeout": "Seconds after which the answer is no longer wanted.",
    "x-data-parallel-rank": "The rank that is to answer, on an engine that has several.",
}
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
    """FastAPI's document, with the inference routes first and a way to give a secret."""
    paths = {path: {"post": _operation(path)} for path in KINDS}
    document["paths"] = paths | document["paths"]
    scheme = {"type": "http", "scheme": "bearer", "description": "A client key or the admin secret"}
    document.setdefault("components", {})["securitySchemes"] = {"secret": scheme}
    document["security"] = [{"secret": []}, {}]
    return document


def _operation(path: str) -> Object:
    kind, (summary, example) = KINDS[path], _ROUTES[path]
    return {
        "tags": ["OpenAI" if kind else "Relayed"],
        "summary": summary,
        "description": "Fields that are not listed reach the engine as they were sent.",
        "operationId": path.strip("/").replace("/", "_"),
        "parameters": [
            {"name": name, "in": "header", "description": text, "schema": {"type": "string"}}
            for name, text in _HEADERS.items()
        ],
        **json_body(request_schema(kind) if kind else _RELAYED, {"model": "default"} | example),
        "responses": _RESPONSES,
    }
