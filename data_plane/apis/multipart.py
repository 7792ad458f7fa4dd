"""The few text fields of a multipart form that routing needs. Its files are never read."""

from email.message import Message
from typing import NamedTuple

from data_plane.codec.limits import check_count
from data_plane.contract.failure import Failure

FORM = "multipart/form-data"
_MOST_PARTS = 1000
_LONGEST_HEAD = 8192
_LONGEST_VALUE = 1024


class Form(NamedTuple):
    body: bytes
    delimiter: bytes
    #: Where the value of each field begins and ends. Of fields with one name, the last counts.
    places: dict[str, tuple[int, int]]

    def text(self, name: str) -> str | None:
        if name not in self.places:
            return None
        begin, end = self.places[name]
        return self.body[begin : min(end, begin + _LONGEST_VALUE)].decode(errors="replace")

    def with_text(self, name: str, text: str) -> bytes:
        whole = memoryview(self.body)
        if name in self.places:
            begin, end = self.places[name]
            return b"".join((whole[:begin], text.encode(), whole[end:]))
        at = self.body.find(self.delimiter)
        head = b'\r\nContent-Disposition: form-data; name="%b"\r\n\r\n' % name.encode()
        return b"".join((self.delimiter, head, text.encode(), b"\r\n", whole[at:]))


def read_form(body: bytes, content_type: str) -> Form:
    """Raises Failure."""
    if not (boundary := _parameter("content-type", content_type, "boundary")):
        raise Failure.invalid("the form's content-type has no boundary")
    delimiter, places = b"--" + boundary.encode(errors="replace"), {}
    at, count = body.find(delimiter), 0
    while at >= 0 and not body.startswith(b"--", at + len(delimiter)):
        check_count(count := count + 1, _MOST_PARTS, "parts in its form")
        head_end = body.find(b"\r\n\r\n", at, at + _LONGEST_HEAD)
        if head_end < 0 or (end := body.find(b"\r\n" + delimiter, head_end + 2)) < 0:
            break
        for line in body[at:head_end].decode("latin-1").split("\r\n")[1:]:
            header, _, value = line.partition(":")
            if header.lower() == "content-disposition":
                places[_parameter(header, value, "name")] = min(head_end + 4, end), end
        at = end + 2
    else:
        if at >= 0:
            return Form(body, delimiter, places)
    raise Failure.invalid("the body is not a whole form with the boundary of its content-type")


def _parameter(header: str, value: str, name: str) -> str:
    message = Message()
    message[header] = value.strip()
    found = message.get_param(name, "", header)
    return found if isinstance(found, str) else found[2]
