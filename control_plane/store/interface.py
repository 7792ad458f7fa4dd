"""The interface of a key-value store whose entries may expire or be evicted."""

from typing import Protocol


class Store(Protocol):
    """Keys are scoped to an owner, which is a team. An owner cannot see another's keys."""

    async def put(self, owner: str, key: str, value: bytes) -> None:
        """Store `value`, or raise Failure."""

    async def get(self, owner: str, key: str) -> bytes | None: ...

    async def delete(self, owner: str, key: str) -> bool:
        """Return whether there was a value. Raises Failure if it may still be stored."""
