"""Finds the attachments in a request body, and rewrites each in place as plain text."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote

from data_plane.codec.jsontext import Object

_NO_URLS = "this server does not fetch URLs"
_NO_FILE_IDS = "this server cannot resolve file ids"
_MAX_NAME_CHARACTERS = 256


class Attachment(NamedTuple):
    #: The file in base64.
    data: str
    #: Why the file cannot be read, if the request does not contain it.
    problem: str
    # Replaces the file in the body with the given text.
    replace: Callable[[str], None]


def attachments_in(body: Object) -> list[Attachment]:
    """Return the attachments in prompt order. Malformed blocks are left for the translator."""
    found = []
    for message in _objects(body.get("messages")):
        for block in _objects(message.get("content")):
            results = _objects(block.get("content")) if block.get("type") == "tool_result" else ()
            found += [_document(x) for x in (block, *results) if x.get("type") == "document"]
    for item in _objects(body.get("input")):
        parts = (*_objects(item.get("content")), *_objects(item.get("output")))
        found += [_input_file(part) for part in parts if part.get("type") == "input_file"]
    return [attachment for attachment in found if attachment is not None]


def _objects(value: Any) -> Iterator[Object]:
    return (each for each in (value if type(value) is list else ()) if type(each) is dict)


def _document(block: Object) -> Attachment | None:
    """Handle a `document` block of the Messages API. Its title and context are preserved."""
    source = block.get("source")
    if type(source) is not dict or source.get("type") in (None, "text", "content"):
        return None

    def replace(text: str) -> None:
        block["source"] = {"type": "text", "data": text}

    if source["type"] == "base64":
        return Attachment(data, "", replace) if type(data := source.get("data")) is str else None
    return Attachment("", _NO_URLS if source["type"] == "url" else _NO_FILE_IDS, replace)


def _input_file(part: Object) -> Attachment | None:
    """Handle a Responses `input_file` part, whose `file_data` is a data URL or plain base64."""
    name, data = part.get("filename"), part.get("file_data")
    heading = f"[File: {name[:_MAX_NAME_CHARACTERS]}]\n" if name and type(name) is str else ""

    def replace(text: str) -> None:
        part.clear()
        part.update(type="input_text", text=heading + text)

    if type(data) is not str or not data:
        if part.get("file_url") or part.get("file_id"):
            return Attachment("", _NO_URLS if part.get("file_url") else _NO_FILE_IDS, replace)
        return Attachment("", "it is empty", replace)
    if not data.startswith("data:"):
        return Attachment(data, "", replace)
    media_type, _, content = data.partition(",")
    if not media_type.endswith(";base64"):
        replace(unquote(content))
    elif media_type.startswith(("data:image/png", "data:image/jpeg", "data:image/webp")):
        part.clear()
        part.update(type="input_image", image_url=data)
    else:
        return Attachment(content, "", replace)
    return None
