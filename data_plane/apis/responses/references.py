"""Resolves `item_reference` items. An output item's id contains the id of its response."""

import re
from collections.abc import Iterator, Sequence

from data_plane.codec.jsontext import Object, load_field
from data_plane.codec.limits import check_count
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND

MAX_REFERENCED_RESPONSES = 2000
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{40})[0-9a-f]{2,8}")


def item_id(prefix: str, response_id: str, index: int) -> str:
    return f"{prefix}_{response_id.removeprefix('resp_')}{index:02x}"


def referenced_ids(body: Object) -> list[str]:
    ids = dict.fromkeys(f"resp_{match[1]}" for _, match in _references(body))
    check_count(len(ids), MAX_REFERENCED_RESPONSES, "referenced responses", "input")
    return list(ids)


def resolve(body: Object, responses: Sequence[bytes]) -> Object:
    """Replace references with the stored items. Raises Failure for a missing or repeated one."""
    stored = {
        item["id"]: item for each in responses for item in load_field(each, "response")["output"]
    }
    items, seen = list(body["input"]), set()
    for index, match in _references(body):
        id, param = match[0], f"input[{index}].id"
        if id in seen:  # Otherwise a small request could expand without limit.
            raise Failure.invalid(f"{param} refers to the item {id!r} a second time", param)
        if id not in stored:
            message = f"{param}: no item {id!r} is stored for this key; it may have expired"
            raise Failure(REASON_NOT_FOUND, message, param)
        seen.add(id)
        items[index] = stored[id]
    return body | {"input": items}


def _references(body: Object) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the position and id of each reference to an item that this router has written."""
    items = body.get("input")
    for index, item in enumerate(items if type(items) is list else ()):
        if type(item) is dict and type(id := item.get("id")) is str:
            kind = item.get("type") or ("message" if "role" in item else "item_reference")
            if kind == "item_reference" and (match := _ITEM_ID.fullmatch(id)):
                yield index, match
