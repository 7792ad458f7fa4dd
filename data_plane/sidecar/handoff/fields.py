"""Removes hand-off fields from client requests. They can make an engine connect to any host."""

from typing import Any

import msgspec

from data_plane.codec.jsontext import dump

_FIELDS = frozenset(
    (
        *("kv_transfer_params", "ec_transfer_params", "disaggregate_info"),
        *("bootstrap_host", "bootstrap_port", "bootstrap_room", "bootstrap_pair_key"),
        "disagg_prefill_dp_rank",
    )
)
# Objects whose fields vLLM or FastDeploy merge into the request.
_HOLDERS = ("vllm_xargs", "metadata", "suffix")


def drop_hand_off_fields(body: dict[str, Any]) -> bool:
    """Remove the fields, and return whether there were any. Values may be `msgspec.Raw`."""
    found = _drop(body)
    for key in body.keys() & _HOLDERS:
        raw = isinstance(body[key], msgspec.Raw)
        holder = msgspec.json.decode(body[key]) if raw else body[key]
        if type(holder) is dict and _drop(holder):
            body[key], found = msgspec.Raw(dump(holder)) if raw else holder, True
    return found


def _drop(fields: dict[str, Any]) -> bool:
    found = _FIELDS.intersection(fields)
    for key in found:
        del fields[key]
    return bool(found)
