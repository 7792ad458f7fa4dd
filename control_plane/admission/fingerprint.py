"""A hash that recognises a request when its client sends it again, for poison detection."""

from google.protobuf.message import Message
from xxhash import xxh3_128

from control_plane.admission.prompt import PromptDigest
from tokenplane.v1.request_pb2 import Request

# The prompt enters through its digest, which is the same for typed and for JSON messages. The other
# fields here differ between two sendings of one request, and do not change the engine's work.
_IGNORED_FIELDS = frozenset(
    (
        *("messages", "prompts", "inputs", "prompt", "model", "resume", "spelling"),
        *("stream_options", "user", "seed", "headers", "content_type"),
    )
)


def fingerprint_of(request: Request, public_name: str, prompt: PromptDigest) -> str:
    # A multipart body has a new boundary each time that it is sent.
    boundary = request.relay.content_type.partition("boundary=")[2].partition(";")[0].strip('"')
    digest = xxh3_128(repr((public_name, prompt.whole, prompt.tokens)).encode())

    def add(message: Message) -> None:
        for field, value in message.ListFields():
            if field.name == "sampling":
                add(value)
            elif field.name == "body" and boundary:
                digest.update(value.replace(boundary.encode(), b""))
            elif field.name not in _IGNORED_FIELDS:
                digest.update(b"\0%d\0" % field.number)
                digest.update(value if isinstance(value, bytes) else str(value).encode())

    add(getattr(request, request.WhichOneof("body") or ""))
    return digest.hexdigest()
