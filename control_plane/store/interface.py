"""The store: values by owner and key, which it may forget."""

from typing import Protocol


class Store(Protocol):
    """An owner is a team, and sees no other's keys."""

    async def put(self, owner: str, key: str, value: bytes) -> None:
        """Raises Failure if the value cannot be kept."""

    async def get(self, owner: str, key: str) -> bytes | None: ...

    async def delete(self, owner: str, key: str) -> bool:
        """Return whether there was a value. Raises Failure if it may still be there."""
