"""The request fields that a running engine says it knows."""

from data_plane.codec.jsontext import Object


def fields_in(openapi: Object, path: str) -> Object | None:
    """The fields of a route's body with their defaults, or None if the document has none."""
    try:
        schema = openapi["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schema = schema["schema"]
        if "$ref" in schema:
            schema = openapi["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        return {name: field.get("default") for name, field in schema["properties"].items()}
    except (AttributeError, LookupError, TypeError):
        return None
