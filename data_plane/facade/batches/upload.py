"""Turns the multipart form of POST /v1/files into upload messages, while it is still arriving."""

from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.types import Receive, Scope

from data_plane.apis.multipart import FORM
from data_plane.contract.batches import MAX_FILE_BYTES, file_too_large
from data_plane.contract.failure import Failure
from data_plane.facade.connection import BODY_PROGRESS
from data_plane.facade.incoming import client_left, headers_of
from tokenplane.v1.batch_pb2 import UploadFileRequest

MESSAGE_BYTES = 1 << 20
# The allowance for everything in the form but the file's content.
_MAX_ENVELOPE_BYTES = 16 << 10


async def upload_messages(scope: Scope, receive: Receive) -> AsyncIterator[UploadFileRequest]:
    """Raises Failure as soon as the form is known to be invalid, or the client disconnects."""
    headers = headers_of(scope)
    form = _Form(headers.get(b"content-type", b""))
    if (length := headers.get(b"content-length", b"")).isdigit():
        if (size_hint := int(length) - _MAX_ENVELOPE_BYTES) > MAX_FILE_BYTES:
            raise file_too_large()
        yield UploadFileRequest(size_hint=max(size_hint, 0))
    while True:
        event = await receive()
        if event["type"] != "http.request":
            raise client_left()
        form.feed(event.get("body", b""))
        if not event.get("more_body"):
            yield form.last_message()
            return
        if len(form.data) >= MESSAGE_BYTES:
            yield form.message()
            scope[BODY_PROGRESS] = form.file_bytes


class _Form:
    def __init__(self, content_type: bytes) -> None:
        kind, options = parse_options_header(content_type)
        if kind.lower() != FORM.encode() or not options.get(b"boundary"):
            raise Failure.invalid(f"send the fields `file` and `purpose` as {FORM}")
        #: The file's content that has not been sent on yet.
        self.data = bytearray()
        self.file_bytes = self._form_bytes = 0
        self._filename: str | None = None
        self._fields: dict[bytes, bytes] = {}
        self._header, self._value, self._part = b"", b"", b""
        self._is_complete = False
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_field,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
        except FormParserError as problem:
            raise Failure.invalid(f"the form is malformed: {problem}") from None

    def feed(self, body: bytes) -> None:
        # Feed in slices, so that the limit on the envelope is enforced before much is parsed.
        for start in range(0, len(body), 4 * _MAX_ENVELOPE_BYTES):
            piece = body[start : start + 4 * _MAX_ENVELOPE_BYTES]
            try:
                self._parser.write(piece)
            except FormParserError as problem:
                raise Failure.invalid(f"the form is malformed: {problem}") from None
            self._form_bytes += len(piece)
            if self._form_bytes - self.file_bytes > _MAX_ENVELOPE_BYTES:
                raise Failure.invalid("the form is too large; send the content as `file`", "file")

    def message(self) -> UploadFileRequest:
        message = UploadFileRequest(data=bytes(self.data))
        self.data.clear()
        return message

    def last_message(self) -> UploadFileRequest:
        if not self._is_complete:
            raise Failure.invalid("the form is incomplete")
        if self._filename is None:
            raise Failure.invalid("the form has no field `file`", "file")
        message = self.message()
        message.filename, message.finish = self._filename, True
        message.purpose = self._fields.get(b"purpose", b"").decode(errors="replace")
        if self._fields.get(b"expires_after[anchor]", b"created_at") != b"created_at":
            raise Failure.invalid("the anchor must be 'created_at'", "expires_after")
        if (seconds := self._fields.get(b"expires_after[seconds]")) is not None:
            message.expires_after.seconds = int(seconds[:12]) if seconds.isdigit() else 0
        return message

    def _on_part_begin(self) -> None:
        self._part = b""

    def _on_header_field(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header.lower() == b"content-disposition":
            _, options = parse_options_header(self._value)
            self._part = options.get(b"name", b"")
            self._fields[self._part] = b""
            if self._part == b"file":
                if self._filename is not None:
                    raise Failure.invalid("the form must have only one file", "file")
                self._filename = options.get(b"filename", b"upload").decode(errors="replace")
        self._header = self._value = b""

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        if self._part == b"file":
            self.data += data[start:end]
            self.file_bytes += end - start
        else:
            self._fields[self._part] = self._fields.get(self._part, b"") + data[start:end]

    def _on_end(self) -> None:
        self._is_complete = True
