"""A message of KV events, as vLLM and SGLang write it in msgpack."""

from array import array
from collections.abc import Hashable
from typing import Any

import msgspec

BlockHash = int | bytes

STORED, REMOVED, CLEARED = "BlockStored", "BlockRemoved", "AllBlocksCleared"
# Up to vLLM 0.23 an event is an array, with its fields in this order.
_FIELDS = {
    STORED: ("block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id", "medium"),
    REMOVED: ("block_hashes", "medium"),
}
# Layers of these kinds keep only a part of a prefix, and drop the rest early.
_PARTIAL_LAYERS = ("sliding", "chunked", "mamba")


class Event(msgspec.Struct):
    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    #: Of all its blocks in a row.
    token_ids: list[Any] = []
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None

    @property
    def place(self) -> Hashable:
        """A block can be in several at once: on the GPU and offloaded, or in groups of layers."""
        return self.medium, self.group_idx

    @property
    def is_of_partial_layers(self) -> bool:
        return any(word in (self.kv_cache_spec_kind or "") for word in _PARTIAL_LAYERS)


def read_batch(payload: bytes) -> list[Event]:
    """Raises ValueError if it is none."""
    try:
        batch = msgspec.msgpack.decode(payload)
        events = batch["events"] if type(batch) is dict else batch[1]
        return msgspec.convert([_as_map(each) for each in events], list[Event])
    except (msgspec.MsgspecError, LookupError, TypeError, RecursionError) as problem:
        raise ValueError(f"not a batch of KV events: {problem}") from None


def packed(token_ids: list[Any]) -> bytes:
    """Four bytes for each id, so that ids can be searched like text. Empty if they are not ids."""
    try:
        return array("I", token_ids).tobytes()
    except (TypeError, OverflowError):
        return b""


def _as_map(event: Any) -> Any:
    if type(event) is not list:
        return event
    return dict(zip(("type", *_FIELDS.get(event[0], ())), event, strict=False))
