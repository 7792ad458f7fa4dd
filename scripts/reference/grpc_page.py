"""The gRPC reference, from the protos and their comments."""

import subprocess
import tempfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from google.api import annotations_pb2
from google.protobuf import descriptor_pb2 as pb

from scripts.reference.markdown import escaped, table

ROOT = Path(__file__).resolve().parents[2]
_PACKAGE = ".tokenplane.v1."
# These come first. The other services are called only by Tokenplane's own processes.
_PUBLIC_SERVICES = ("InferenceService", "AdminService", "EngineService")
# The numbers of descriptor.proto's fields, which make up the path of a comment.
_MESSAGES, _ENUMS, _SERVICES, _MEMBERS, _NESTED_MESSAGES, _NESTED_ENUMS = 4, 5, 6, 2, 3, 4

Location = tuple[int, ...]


class ProtoFile:
    def __init__(self, proto: pb.FileDescriptorProto) -> None:
        self.proto = proto
        self._comments = {
            tuple(each.path): each.leading_comments for each in proto.source_code_info.location
        }

    def comment(self, *path: int) -> str:
        return "\n".join(line.strip() for line in self._comments[path].strip().splitlines())

    def services(self) -> Iterator[tuple[str, str]]:
        """Yield the name and the section of each service."""
        for at, service in enumerate(self.proto.service):
            rows = [
                (
                    f"`{method.name}`",
                    "stream " * method.client_streaming + _link(method.input_type),
                    "stream " * method.server_streaming + _link(method.output_type),
                    self.comment(_SERVICES, at, _MEMBERS, number) + _rest_route(method),
                )
                for number, method in enumerate(service.method)
            ]
            methods = table(("RPC", "Request", "Response", "Description"), rows)
            about = escaped(self.comment(_SERVICES, at))
            yield service.name, f"\n## {service.name}\n\n{about}\n\n{methods}"

    def types(self) -> Iterator[str]:
        for at, message in enumerate(self.proto.message_type):
            yield from self._message(message, (_MESSAGES, at), "")
        for at, enum in enumerate(self.proto.enum_type):
            yield self._enum(enum, (_ENUMS, at), "")

    def _message(self, message: pb.DescriptorProto, path: Location, scope: str) -> Iterator[str]:
        rows = [
            (f"`{field.name}`", _type(field, message), self.comment(*path, _MEMBERS, at))
            for at, field in enumerate(message.field)
        ]
        name = scope + message.name
        fields = "\n" + table(("Field", "Type", "Description"), rows) if rows else ""
        yield f"\n#### {name}\n\n{escaped(self.comment(*path))}\n{fields}"
        for at, nested in enumerate(message.nested_type):
            if not nested.options.map_entry:
                yield from self._message(nested, (*path, _NESTED_MESSAGES, at), f"{name}.")
        for at, enum in enumerate(message.enum_type):
            yield self._enum(enum, (*path, _NESTED_ENUMS, at), f"{name}.")

    def _enum(self, enum: pb.EnumDescriptorProto, path: Location, scope: str) -> str:
        values = table(("Value", "Description"), self.values(enum, path))
        return f"\n#### {scope}{enum.name}\n\n{escaped(self.comment(*path))}\n\n{values}"

    def values(self, enum: pb.EnumDescriptorProto, path: Location) -> list[tuple[str, str]]:
        return [
            (f"`{value.name}`", self.comment(*path, _MEMBERS, at))
            for at, value in enumerate(enum.value)
        ]


@cache
def proto_files() -> list[ProtoFile]:
    """Compile the protos. The stubs in gen/ cannot be used, because they have no comments."""
    with tempfile.NamedTemporaryFile() as compiled:
        protoc = [str(ROOT / ".build/stubs-venv/bin/python"), "-m", "grpc_tools.protoc"]
        protoc += [f"-I{ROOT / 'proto'}", f"-I{Path(annotations_pb2.__file__).parents[2]}"]
        protoc += ["--include_source_info", f"--descriptor_set_out={compiled.name}"]
        subprocess.run([*protoc, *sorted((ROOT / "proto").rglob("*.proto"))], check=True)
        files = pb.FileDescriptorSet.FromString(Path(compiled.name).read_bytes()).file
    return sorted(map(ProtoFile, files), key=lambda file: file.proto.name)


def enum_comments(name: str) -> dict[int, str]:
    """Return the comment of each value of a top-level enum, by its number."""
    return {
        value.number: file.comment(_ENUMS, at, _MEMBERS, position)
        for file in proto_files()
        for at, enum in enumerate(file.proto.enum_type)
        if enum.name == name
        for position, value in enumerate(enum.value)
    }


def generate() -> str:
    services = dict(service for file in proto_files() for service in file.services())
    parts = [services.pop(name) for name in _PUBLIC_SERVICES]
    parts += [*services.values(), "\n## Messages and enums\n"]
    for file in proto_files():
        parts += [f"\n### {Path(file.proto.name).name}\n", *file.types()]
    return "".join(parts)


def _rest_route(method: pb.MethodDescriptorProto) -> str:
    rule = method.options.Extensions[annotations_pb2.http]
    verb = rule.WhichOneof("pattern")
    return f" REST: `{verb.upper()} {getattr(rule, verb)}`" if verb else ""


def _type(field: pb.FieldDescriptorProto, message: pb.DescriptorProto) -> str:
    for entry in message.nested_type:
        if entry.options.map_entry and field.type_name.endswith(f".{entry.name}"):
            return "map from " + " to ".join(_type(each, entry) for each in entry.field)
    scalar = pb.FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
    name = _link(field.type_name) if field.type_name else scalar
    if field.label == field.LABEL_REPEATED:
        return f"repeated {name}"
    if field.proto3_optional:
        return f"optional {name}"
    if field.HasField("oneof_index"):
        return f"{name}, in oneof `{message.oneof_decl[field.oneof_index].name}`"
    return name


def _link(type_name: str) -> str:
    if not type_name.startswith(_PACKAGE):
        return type_name.removeprefix(".")
    name = type_name.removeprefix(_PACKAGE)
    return f"[{name}](#{name.replace('.', '').lower()})"
