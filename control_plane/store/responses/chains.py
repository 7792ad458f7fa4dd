"""The layout of responses in one store, in which a chain takes space linear in its length.

A response's `messages_json` repeats that of its previous response, and appends to it. Only the
appended text is stored. The responses thus form a tree, which is cut into runs: the first child of
a response continues its parent's run, and any other child starts a run of its own. A text's key is
its run and position, so a run of any length is read in one round trip.

    a0 - a1 - a2        b1 needs the texts a0, b0 and b1
      \\- b0 - b1

Removing a response erases its object at once. Its text stays for as long as it has descendants, and
goes with the last of them, in the same transaction.

Objects and texts also have an expiry in the store, which holds while no router is running. A
chain's texts expire together, at twice the maximum age, so a response that would outlive them
starts a new tree with a full copy.
"""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
from xxhash import xxh3_128_digest

from control_plane.store.backends.backend import Value
from control_plane.store.responses.tombstones import Name
from control_plane.store.responses.transaction import Transaction, transact
from control_plane.store.store import Store
from tokenplane.v1.response_pb2 import StoredResponse

#: What a response's keys, node and indexes take, roughly.
OVERHEAD_BYTES = 2000
# Precedes an object whose messages are in texts. No serialized message begins with this byte.
_CHAINED = b"\0"
# Takes the place of a deleted response, so that a delayed write cannot bring it back.
_TOMBSTONE = b""


class Entry(NamedTuple):
    """A row of the index of responses by age."""

    key: str
    name: Name
    stored_at: float


class _Node(msgspec.Struct, array_like=True):
    """A response's place in its tree. It exists for as long as the response's text does."""

    #: The length and hash of the texts from the root up to and including this one.
    length: int
    digest: bytes
    texts_expire_at: float
    #: The id of the run's first response, and that response's parent.
    run: str
    run_parent: str = ""
    position: int = 0
    parent: str = ""
    #: Whether a child continues the run. The other children are counted under another key.
    is_continued: bool = False
    text_bytes: int = 0
    #: Both are 0 once the response has been removed.
    object_bytes: int = 0
    stored_at: float = 0


class _Link(msgspec.Struct):
    previous_response_id: str | None = None


class Chains:
    """Every method raises Failure if the store does."""

    def __init__(self, store: Store, max_age: Callable[[], float]) -> None:
        self._table, self._max_age = store.table("response"), max_age

    async def put(self, owner: str, response: StoredResponse, stored_at: float) -> int:
        """Store or replace a response, unless it has a tombstone. Return the bytes added."""
        name, parent_id = (owner, response.id), _previous_id(response)
        messages = response.messages_json
        # The text leaves out the closing bracket, because a child has a comma in its place.
        text = memoryview(messages)[:-1]
        digest = xxh3_128_digest(text)
        rest = StoredResponse(
            id=response.id,
            response_json=response.response_json,
            messages_json=messages[-1:],
            copied_at=response.copied_at,
        )

        async def put(change: Transaction) -> int:
            await change.load([_key(name), _node_key(name), _node_key((owner, parent_id))])
            if change.get(_key(name)) == _TOMBSTONE:
                return 0
            if (node := _node(change, name)) is None:
                node = _Node(len(text), digest, stored_at + 2 * self._max_age(), run=response.id)
                self._add_text(change, name, node, parent_id, text, stored_at)
            _remove_object(change, name, node)
            if node.digest == digest and not self._outlives(node, stored_at):
                data = _CHAINED + rest.SerializeToString()
            else:  # It replaces a response with other messages, which children may depend on.
                data = response.SerializeToString()
            node.object_bytes, node.stored_at = len(data), stored_at
            lifetime = stored_at + self._max_age() - time.time()
            change.changes[_key(name)] = Value(data, lifetime, is_private=True)
            change.changes[_age_key(name, stored_at)] = Value(b"")
            change.add(_size_key(owner), len(data))
            _set_node(change, name, node)
            return change.added(_size_key(owner))

        return await transact(self._table, put)

    async def get(self, name: Name) -> tuple[StoredResponse, float] | None:
        """Return a response and when it was stored. A deleted one is an empty message."""
        data, packed = await self._table.get_many([_key(name), _node_key(name)])
        node = _decode_node(packed) if packed else None
        if data is None or (data and node and node.stored_at + self._max_age() <= time.time()):
            return None
        response = StoredResponse.FromString(data.removeprefix(_CHAINED))
        if data.startswith(_CHAINED):
            if node is None or (text := await self._read_text(name[0], node)) is None:
                return None
            response.messages_json = text + response.messages_json
        return response, node.stored_at if node else 0

    async def copies(self, names: Sequence[Name]) -> dict[Name, float]:
        """The `copied_at` of each of `names` that is stored."""
        rows = zip(names, await self._table.get_many(list(map(_key, names))), strict=True)
        return {
            name: StoredResponse.FromString(data.removeprefix(_CHAINED)).copied_at
            for name, data in rows
            if data
        }

    async def remove(self, names: Sequence[Name], *, leave_tombstones: bool = False) -> None:
        async def remove(change: Transaction) -> None:
            await change.load(key for name in names for key in _tree_keys(name))
            for name in names:
                await _remove(change, name)
                if leave_tombstones:
                    change.changes[_key(name)] = Value(_TOMBSTONE, self._max_age())
                    # A full Valkey accepts only a write that also deletes something.
                    change.changes.setdefault(_node_key(name), None)

        await transact(self._table, remove)

    async def sizes(self) -> dict[str, int]:
        """The bytes that each owner's responses take."""
        return {
            msgspec.json.decode(key.removeprefix("size/")): int(size)
            async for key, size in self._table.items("size/")
        }

    async def oldest(self, owner: str, limit: int, after: str = "") -> list[Entry]:
        """List an owner's responses, oldest first. `after` is the key of an earlier entry."""
        entries, prefix = [], _age_prefix(owner)
        for key in await self._table.keys(prefix, after=after, limit=limit):
            microseconds, id = key[len(prefix) :].split("/", 1)
            entries.append(Entry(key, (owner, id), int(microseconds) / 1e6))
        return entries

    async def evict(self, entries: Sequence[Entry], enough_bytes: float = math.inf) -> int:
        """Remove some of one owner's responses, until enough is free. Return how much is."""

        async def evict(change: Transaction) -> int:
            await change.load(key for each in entries for key in _tree_keys(each.name))
            freed = 0
            for key, name, _ in entries:
                node = _node(change, name)
                if node and key == _age_key(name, node.stored_at):  # It may be gone by now.
                    await _remove(change, name)
                change.changes[key] = None
                if (freed := -change.added(_size_key(name[0]))) >= enough_bytes:
                    break
            return freed

        return await transact(self._table, evict)

    def _outlives(self, node: _Node, stored_at: float) -> bool:
        return stored_at + self._max_age() > node.texts_expire_at

    def _add_text(
        self,
        change: Transaction,
        name: Name,
        node: _Node,
        parent_id: str,
        text: memoryview,
        stored_at: float,
    ) -> None:
        """Attach a new node to its parent if that is possible, and store what its text adds."""
        owner = name[0]
        parent = _node(change, parent_name := (owner, parent_id)) if parent_id else None
        if (
            parent
            and not self._outlives(parent, stored_at)
            and xxh3_128_digest(text[: parent.length]) == parent.digest
        ):
            text, node.parent = text[parent.length :], parent_id
            node.texts_expire_at = parent.texts_expire_at
            if parent.is_continued:
                node.run_parent = parent_id
                change.add(_branches_key(parent_name), 1)
            else:
                node.run, node.run_parent = parent.run, parent.run_parent
                node.position, parent.is_continued = parent.position + 1, True
                _set_node(change, parent_name, parent)
        node.text_bytes = len(text) + OVERHEAD_BYTES
        value = Value(bytes(text), node.texts_expire_at - time.time(), is_private=True)
        change.changes[_text_prefix(owner, node) + str(node.position)] = value
        change.add(_size_key(owner), node.text_bytes)

    async def _read_text(self, owner: str, last: _Node) -> bytes | None:
        """Join the texts up to `last`. None if one is gone, for instance by Valkey's eviction."""
        node, runs = last, list[bytes]()
        while True:
            prefix = _text_prefix(owner, node)
            keys = [f"{prefix}{position}" for position in range(node.position + 1)]
            *texts, packed = await self._table.get_many(
                [*keys, _node_key((owner, node.run_parent))]
            )
            runs.append(b"".join(filter(None, texts)))
            if not (node.run_parent and packed):
                break
            node = _decode_node(packed)
        text = b"".join(reversed(runs))
        return text if xxh3_128_digest(text) == last.digest else None


async def _remove(change: Transaction, name: Name) -> None:
    """Remove a response's object, and then every text up the tree that nothing needs any more."""
    owner, node = name[0], _node(change, name)
    change.changes[_key(name)] = None
    if node is None:
        return
    _remove_object(change, name, node)
    while not (node.stored_at or node.is_continued or change.count(_branches_key(name))):
        change.changes[_node_key(name)] = None
        change.changes[_text_prefix(owner, node) + str(node.position)] = None
        change.add(_size_key(owner), -node.text_bytes)
        if not node.parent:
            return
        await change.load(_tree_keys(name := (owner, node.parent)))
        if (parent := _node(change, name)) is None:
            return
        if node.position:
            parent.is_continued = False
        else:
            change.add(_branches_key(name), -1)
        node = parent
    _set_node(change, name, node)


def _remove_object(change: Transaction, name: Name, node: _Node) -> None:
    if node.stored_at:
        change.changes[_age_key(name, node.stored_at)] = None
        change.add(_size_key(name[0]), -node.object_bytes)
        node.object_bytes, node.stored_at = 0, 0


def _previous_id(response: StoredResponse) -> str:
    with contextlib.suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        return _decode_link(response.response_json).previous_response_id or ""
    return ""


_decode_link = msgspec.json.Decoder(_Link).decode
_decode_node = msgspec.msgpack.Decoder(_Node).decode


def _node(change: Transaction, name: Name) -> _Node | None:
    return _decode_node(packed) if (packed := change.get(_node_key(name))) else None


def _set_node(change: Transaction, name: Name, node: _Node) -> None:
    change.changes[_node_key(name)] = Value(msgspec.msgpack.encode(node))


def _key(name: Name | str) -> str:
    return msgspec.json.encode(name).decode()


def _node_key(name: Name) -> str:
    return f"node/{_key(name)}"


def _branches_key(name: Name) -> str:
    return f"branches/{_key(name)}"


def _tree_keys(name: Name) -> tuple[str, str]:
    return _node_key(name), _branches_key(name)


def _text_prefix(owner: str, node: _Node) -> str:
    return f"text/{_key((owner, node.run))}/"


def _size_key(owner: str) -> str:
    return f"size/{_key(owner)}"


def _age_prefix(owner: str) -> str:
    return f"age/{_key(owner)}/"


def _age_key(name: Name, stored_at: float) -> str:
    return f"{_age_prefix(name[0])}{int(stored_at * 1e6):017}/{name[1]}"
