"""Decoding a batch of KV cache events, which vLLM and SGLang publish as msgpack."""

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
# These kinds of layer cache only part of a prefix, and evict the rest early.
_PARTIAL_LAYERS = ("sliding", "chunked", "mamba")


class Event(msgspec.Struct):
    type: str
    block_hashes: list[BlockHash] = []
    parent_block_hash: BlockHash | None = None
    #: The token ids of all of the event's blocks, concatenated.
    token_ids: list[Any] = []
    block_size: int = 0
    medium: str | None = None
    group_idx: int | None = None
    kv_cache_spec_kind: str | None = None

    @property
    def place(self) -> Hashable:
        """Where a block is stored. It can have copies on several media and layer groups."""
        return self.medium, self.group_idx

    @property
    def is_of_partial_layers(self) -> bool:
        return any(word in (self.kv_cache_spec_kind or "") for word in _PARTIAL_LAYERS)


def read_batch(payload: bytes) -> list[Event]:
    """Raises ValueError if the payload is malformed."""
    try:
        batch = msgspec.msgpack.decode(payload)
        events = batch["events"] if type(batch) is dict else batch[1]
        return msgspec.convert([_as_map(each) for each in events], list[Event])
    except (msgspec.MsgspecError, LookupError, TypeError, RecursionError) as problem:
        raise ValueError(f"not a batch of KV events: {problem}") from None


def packed(token_ids: list[Any]) -> bytes:
    """Pack ids into four bytes each, so that they can be searched as bytes. Empty if invalid."""
    try:
        return array("I", token_ids).tobytes()
    except (TypeError, OverflowError):
        return b""


def _as_map(event: Any) -> Any:
    if type(event) is not list:
        return event
    return dict(zip(("type", *_FIELDS.get(event[0], ())), event, strict=False))
