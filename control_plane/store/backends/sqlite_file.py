"""The SQLite database file: its format and its statements. Every call here blocks.

The file uses a rollback journal, not a write-ahead log. One thread makes every call, so a log would
add no concurrency, and it would keep copies of deleted data and need free space just to be read.

Each operation is a few statements however many rows it has, because the sqlite3 module competes
with the event loop for the interpreter lock once for every row.
"""

import contextlib
import itertools
import os
import sqlite3
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from control_plane.store.backends.backend import Commit, Range, Value, counted

FORMAT_VERSION = 1
_APPLICATION_ID = int.from_bytes(b"Tkpl")
_PAGE_BYTES = 1024
_LOCK_TIMEOUT_SECONDS = 1.0
_ROWS_PER_STATEMENT = 200
_VACUUM_PAGES = 1000
_SCHEMA = f"""
    PRAGMA page_size = {_PAGE_BYTES};
    PRAGMA auto_vacuum = INCREMENTAL;
    BEGIN IMMEDIATE;
    CREATE TABLE entries (key BLOB NOT NULL UNIQUE, expires_at REAL, padding BLOB, value BLOB);
    CREATE INDEX expiry ON entries (expires_at) WHERE expires_at IS NOT NULL;
    PRAGMA application_id = {_APPLICATION_ID};
    PRAGMA user_version = {FORMAT_VERSION};
    COMMIT;
"""
_SETTINGS = """
    PRAGMA journal_mode = TRUNCATE;
    PRAGMA synchronous = FULL;
    PRAGMA secure_delete = ON;
    PRAGMA temp_store = MEMORY;
    PRAGMA cache_size = -16000;
"""
_UNEXPIRED = "(expires_at IS NULL OR expires_at > ?)"

Item = TypeVar("Item")


class SqliteFile:
    """An open database. Every method raises sqlite3.Error or OSError."""

    def __init__(self, path: Path, *, is_read_only: bool = False) -> None:
        _create_private(path)
        uri = f"{path.absolute().as_uri()}?mode={'ro' if is_read_only else 'rw'}"
        self._db = sqlite3.connect(
            uri, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, uri=True
        )
        try:
            self._check_format()
            self._db.executescript(_SETTINGS)
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        """Close the file, and roll back an unfinished transaction."""
        self._db.close()

    def read(self, table: str, keys: Sequence[str]) -> list[bytes | None]:
        names, found = [_name(table, key) for key in keys], dict[bytes, bytes]()
        for batch in _batches(names):
            listing, data = self._db.execute(
                "SELECT group_concat(hex(key) || ':' || length(value)),"
                " CAST(group_concat(value, '') AS BLOB) FROM entries"
                f" WHERE key IN ({_marks('?', batch)}) AND {_UNEXPIRED}",
                (*batch, time.time()),
            ).fetchone()
            start = 0
            for entry in listing.split(",") if listing else ():
                name, length = entry.split(":")
                found[bytes.fromhex(name)] = (data or b"")[start : (start := start + int(length))]
        return list(map(found.get, names))

    def keys(self, span: Range) -> list[str]:
        (listing,) = self._db.execute(
            "SELECT group_concat(hex(key)) FROM (SELECT key FROM entries"
            f" WHERE key >= ? AND key < ? AND {_UNEXPIRED}"
            f" ORDER BY key {'DESC' if span.reverse else 'ASC'} LIMIT ?)",
            (_name(span.table, span.start), _name(span.table, span.stop), time.time(), span.limit),
        ).fetchone()
        names = sorted(listing.split(","), reverse=span.reverse) if listing else []
        return [bytes.fromhex(name).decode()[len(span.table) + 1 :] for name in names]

    def commit(self, commits: Sequence[Commit]) -> list[bool]:
        """Apply `commits` in one transaction, so that they share the time of syncing to disk."""
        self._db.execute("BEGIN IMMEDIATE")
        results = list(map(self._apply, commits))
        self._db.execute("COMMIT")
        return results

    def check_writable(self) -> None:
        self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def tidy(self) -> bool:
        """Erase some expired values, or return some free space. False if nothing is left to do."""
        now, expired = time.time(), "SELECT rowid FROM entries WHERE expires_at <= ?"
        sizes = self._db.execute(
            "SELECT length(value) FROM entries WHERE expires_at <= ? LIMIT ?",
            (now, _ROWS_PER_STATEMENT),
        ).fetchall()
        if sizes:
            totals = itertools.accumulate(size for (size,) in sizes)
            count = 1 + sum(total < _VACUUM_PAGES * _PAGE_BYTES for total in totals)
            self._db.execute(
                f"DELETE FROM entries WHERE rowid IN ({expired} LIMIT ?)", (now, count)
            )
            return True
        if self._pragma("freelist_count") < _VACUUM_PAGES + self._pragma("page_count") // 4:
            return False
        self._db.executescript(f"PRAGMA incremental_vacuum({_VACUUM_PAGES})")
        return True

    def _apply(self, commit: Commit) -> bool:
        table, now = commit.table, time.time()
        counters = [key for key, change in commit.changes.items() if isinstance(change, int)]
        needed = [*commit.expected, *counters]
        current = dict(zip(needed, self.read(table, needed), strict=True))
        if any(current[key] != value for key, value in commit.expected.items()):
            return False
        rows, deleted = [], []
        for key, change in commit.changes.items():
            name = _name(table, key)
            value = counted(current[key], change) if isinstance(change, int) else change
            if value is None:
                deleted.append(name)
            else:
                expires_at = None if value.ttl is None else now + value.ttl
                rows.append((name, expires_at, _padding(name, value), value.data))
        for names in _batches(deleted):
            self._db.execute(f"DELETE FROM entries WHERE key IN ({_marks('?', names)})", names)
        for batch in _batches(rows):
            self._db.execute(
                f"REPLACE INTO entries VALUES {_marks('(?, ?, ?, ?)', batch)}",
                list(itertools.chain.from_iterable(batch)),
            )
        return True

    def _check_format(self) -> None:
        if not self._pragma("page_count"):
            self._db.executescript(_SCHEMA)
        elif self._pragma("application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        elif (version := self._pragma("user_version")) != FORMAT_VERSION:
            raise sqlite3.DatabaseError(
                f"it has format {version}, and this release reads {FORMAT_VERSION}"
            )

    def _pragma(self, name: str) -> int:
        return int(self._db.execute(f"PRAGMA {name}").fetchone()[0])


def _padding(name: bytes, value: Value) -> bytes | None:
    """Zeros that push a private value out of the B-tree page, into overflow pages.

    `secure_delete` zeroes a deleted row, but not the stale copies that rebalancing the tree left in
    the unused parts of pages. Overflow pages are never copied. SQLite keeps the first
    `minimum + (row size - minimum) % (page size - 4)` bytes of a large row in the tree, so the
    padding makes that remainder small, and covers those bytes.
    """
    if not value.is_private:
        return None
    minimum = (_PAGE_BYTES - 12) * 32 // 255 - 23
    margin = minimum + 32  # The row's header and expiry time take less than 32 bytes.
    return bytes(margin + (minimum - margin - len(name) - len(value.data)) % (_PAGE_BYTES - 4))


def _create_private(path: Path) -> None:
    """Create the file if needed, for its owner only. SQLite gives its journal the same mode."""
    with contextlib.suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
    for file in path, path.with_name(f"{path.name}-journal"):
        if file.exists() and (mode := file.stat().st_mode) & (stat.S_IRWXG | stat.S_IRWXO):
            file.chmod(mode & stat.S_IRWXU)
    if path.stat().st_size == 1:  # SQLite would take it for an empty file, and overwrite it.
        raise sqlite3.DatabaseError("file is not a database")


def _name(table: str, key: str) -> bytes:
    return f"{table}:{key}".encode()


def _marks(mark: str, items: Sequence[object]) -> str:
    return ", ".join([mark] * len(items))


def _batches(items: list[Item]) -> Iterator[list[Item]]:
    for start in range(0, len(items), _ROWS_PER_STATEMENT):
        yield items[start : start + _ROWS_PER_STATEMENT]
