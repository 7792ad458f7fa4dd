"""Generates the OpenAPI operations and schemas for the REST gateway."""

from typing import Any

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.descriptor_pb2 import DescriptorProto
from google.rpc.status_pb2 import Status

from data_plane.facade.gateway.binding import Binding
from data_plane.facade.gateway.examples import BODIES, PATH_FIELDS

Schema = dict[str, Any]

_SCALARS: dict[int, Schema] = {
    FieldDescriptor.CPPTYPE_BOOL: {"type": "boolean"},
    FieldDescriptor.CPPTYPE_DOUBLE: {"type": "number", "format": "double"},
    FieldDescriptor.CPPTYPE_FLOAT: {"type": "number", "format": "float"},
    FieldDescriptor.CPPTYPE_INT32: {"type": "integer", "format": "int32"},
    FieldDescriptor.CPPTYPE_UINT32: {"type": "integer", "format": "int64"},
    FieldDescriptor.CPPTYPE_INT64: {"type": "string", "format": "int64"},
    FieldDescriptor.CPPTYPE_UINT64: {"type": "string", "format": "uint64"},
    FieldDescriptor.CPPTYPE_STRING: {"type": "string"},
}
_WELL_KNOWN: dict[str, Schema] = {
    "google.protobuf.Duration": {"type": "string", "description": "Seconds, as in 1.5s"},
    "google.protobuf.Timestamp": {"type": "string", "format": "date-time"},
    "google.protobuf.Any": {
        "type": "object",
        "properties": {"@type": {"type": "string"}},
        "additionalProperties": True,
    },
}


class Schemas:
    """Describes operations, and collects the schemas of the messages that they refer to."""

    def __init__(self) -> None:
        self.by_name: dict[str, Schema] = {}

    def operation(self, binding: Binding) -> Schema:
        method = binding.method
        reply, error = self._message(method.output_type), self._message(Status.DESCRIPTOR)
        about, examples = "The reply.", PATH_FIELDS.get(method.name, {})
        if method.server_streaming:
            reply = {"type": "object", "properties": {"result": reply, "error": error}}
            about = "A stream: one such object on each line."
        operation: Schema = {
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                | ({"example": examples[name]} if name in examples else {})
                for name in binding.path_fields
            ]
            + [
                {"name": field.json_name, "in": "query", "schema": self._value(field)}
                for field in binding.query_fields
            ],
            "responses": {
                "200": {"description": about, **_content(reply)},
                "default": {"description": "An error.", **_content(error)},
            },
        }
        if binding.has_body:
            example = BODIES.get(method.name, {})
            operation["requestBody"] = _content(self._message(method.input_type), example=example)
        return operation

    def _message(self, message: Descriptor) -> Schema:
        if message.full_name in _WELL_KNOWN:
            return _WELL_KNOWN[message.full_name]
        if message.full_name not in self.by_name:
            # Register the schema before its fields, because a message may be recursive.
            schema = self.by_name[message.full_name] = {"type": "object"}
            schema["properties"] = {each.json_name: self._field(each) for each in message.fields}
        return {"$ref": f"#/components/schemas/{message.full_name}"}

    def _field(self, field: FieldDescriptor) -> Schema:
        inner = field.message_type
        if inner is not None and inner.GetOptions().map_entry:
            values = self._value(inner.fields_by_name["value"])
            return {"type": "object", "additionalProperties": values}
        if _is_repeated(field):
            return {"type": "array", "items": self._value(field)}
        if inner is not None:
            return {"anyOf": [self._value(field), {"type": "null"}]}
        return self._value(field)

    def _value(self, field: FieldDescriptor) -> Schema:
        if field.message_type is not None:
            return self._message(field.message_type)
        if field.enum_type is not None:
            return {"type": "string", "enum": [value.name for value in field.enum_type.values]}
        if field.type == FieldDescriptor.TYPE_BYTES:
            return {"type": "string", "format": "byte"}
        return _SCALARS[field.cpp_type]


def _is_repeated(field: FieldDescriptor) -> bool:
    """Protobuf 5 has only `field.label`, and protobuf 7 only `field.is_repeated`."""
    message = DescriptorProto()
    assert field.containing_type is not None
    field.containing_type.CopyToProto(message)
    return message.field[field.index].label == FieldDescriptor.LABEL_REPEATED


def _content(schema: Schema, **more: object) -> Schema:
    return {"content": {"application/json": {"schema": schema, **more}}}
