"""Reads the few text fields of a multipart form that routing needs, without parsing its files."""

from email.message import Message
from typing import NamedTuple

from data_plane.codec.limits import check_count
from data_plane.contract.failure import Failure

FORM = "multipart/form-data"
_MAX_PARTS = 1000
_MAX_HEADER_BYTES = 8192
_MAX_VALUE_BYTES = 1024


class Form(NamedTuple):
    body: bytes
    delimiter: bytes
    # The start and end offsets of each field's value. For a repeated name, the last one wins.
    offsets: dict[str, tuple[int, int]]

    def text(self, name: str) -> str | None:
        if name not in self.offsets:
            return None
        begin, end = self.offsets[name]
        return self.body[begin : min(end, begin + _MAX_VALUE_BYTES)].decode(errors="replace")

    def with_text(self, name: str, text: str) -> bytes:
        whole = memoryview(self.body)
        if name in self.offsets:
            begin, end = self.offsets[name]
            return b"".join((whole[:begin], text.encode(), whole[end:]))
        at = self.body.find(self.delimiter)
        head = b'\r\nContent-Disposition: form-data; name="%b"\r\n\r\n' % name.encode()
        return b"".join((self.delimiter, head, text.encode(), b"\r\n", whole[at:]))


def read_form(body: bytes, content_type: str) -> Form:
    """Locate the form's fields. Raises Failure if it is malformed."""
    if not (boundary := _parameter("content-type", content_type, "boundary")):
        raise Failure.invalid("the form's content-type has no boundary")
    delimiter, offsets = b"--" + boundary.encode(errors="replace"), {}
    at, count = body.find(delimiter), 0
    while at >= 0 and not body.startswith(b"--", at + len(delimiter)):
        check_count(count := count + 1, _MAX_PARTS, "parts in its form")
        head_end = body.find(b"\r\n\r\n", at, at + _MAX_HEADER_BYTES)
        if head_end < 0 or (end := body.find(b"\r\n" + delimiter, head_end + 2)) < 0:
            break
        for line in body[at:head_end].decode("latin-1").split("\r\n")[1:]:
            header, _, value = line.partition(":")
            if header.lower() == "content-disposition":
                offsets[_parameter(header, value, "name")] = min(head_end + 4, end), end
        at = end + 2
    else:
        if at >= 0:
            return Form(body, delimiter, offsets)
    raise Failure.invalid("the form is incomplete, or does not use its content-type's boundary")


def _parameter(header: str, value: str, name: str) -> str:
    message = Message()
    message[header] = value.strip()
    found = message.get_param(name, "", header)
    return found if isinstance(found, str) else found[2]
