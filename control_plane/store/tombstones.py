"""Moved to responses/tombstones.py. Only store/shared imports this."""

from control_plane.store.responses.tombstones import Name, Tombstones

__all__ = ["Name", "Tombstones"]
