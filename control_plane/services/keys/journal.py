"""A second copy of the issued keys' records, for a start while the store is unusable.

Without it, such a router could not tell whether it requires keys, nor which keys are valid. The
file is append-only, with one base64 `KeyRecord` and its CRC on each line. It belongs to one store,
so keys never move to another.
"""

import base64
import contextlib
import hashlib
import os
import zlib
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import DecodeError

from control_plane.store.store import Store
from tokenplane.v1.key_pb2 import KeyRecord


class Journal:
    """A local file of issued keys. Every method does blocking I/O, and may raise OSError."""

    def __init__(self, store: Store, state_folder: Path) -> None:
        if store.is_shared:
            name = hashlib.sha256(os.fsencode(store.location)).hexdigest()[:16]
            self.path = state_folder / f"issued-keys-{name}"
        else:  # A database's folder is renamed when the router's address changes.
            self.path = Path(store.location).with_name("issued-keys")

    def may_exist(self) -> bool:
        """True too if the file's folder is closed to this user, since it may hold a journal."""
        folder = self.path.parent
        is_hidden = os.path.isdir(folder) and not os.access(folder, os.X_OK)
        return os.path.lexists(self.path) or is_hidden

    def read(self) -> list[KeyRecord]:
        """Return the records. A line that a crash or a full disk cut short is skipped."""
        records = []
        for line in self.path.read_bytes().split():
            with contextlib.suppress(ValueError, DecodeError):
                data, _, checksum = line.partition(b":")
                if checksum == _checksum(data):
                    records.append(KeyRecord.FromString(base64.b64decode(data)))
        return records

    def append(self, records: Iterable[KeyRecord]) -> None:
        encoded = (base64.b64encode(record.SerializeToString()) for record in records)
        # Each line starts with the line break, which ends a line that was cut short.
        lines = b"".join(b"\n%s:%s" % (data, _checksum(data)) for data in encoded)
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        with open(os.open(self.path, flags, 0o600), "ab") as file:
            file.write(lines)
            file.flush()
            os.fsync(file.fileno())


def _checksum(data: bytes) -> bytes:
    """Detects a truncated record, which could still parse, but without its expiry or revocation."""
    return b"%08x" % zlib.crc32(data)
