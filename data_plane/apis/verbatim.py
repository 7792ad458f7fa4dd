"""Passes an HTTP engine's own JSON to the client, unchanged except for the model name."""

from data_plane.codec.jsontext import Object, dump, split_object
from data_plane.codec.outputs import output_json
from data_plane.codec.requests import Kind
from tokenplane.v1.output_pb2 import Output


def verbatim_body(kind: Kind, output: Output, model: str) -> bytes:
    """Return the body of a unary response."""
    is_typed = output.choices or output.embeddings or output.HasField("spelling")
    if is_typed or output.HasField("usage") or output.HasField("id") or output.HasField("created"):
        return dump(renamed(output_json(kind, output, streamed=False), model))
    # The engine honored `Request.wants_json`, so only the top level needs parsing.
    return dump(renamed(split_object(output.extra_json or "{}"), model))


def renamed(value: Object, model: str) -> Object:
    if model and "model" in value:
        value["model"] = model
    return value
