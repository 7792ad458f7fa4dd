"""Chooses and locks the folder that holds a router's SQLite database.

By default it is `routers/HOST_HTTPPORT_GRPCPORT` in the state folder. A router whose address has
changed takes over, and renames, the folder of a stopped router that had one of its two ports.
"""

import errno
import fcntl
import os
from pathlib import Path

_FILE_NAME = "store.sqlite3"


class SqliteFolder:
    def __init__(self, path: Path, *, may_adopt: bool = False) -> None:
        self._path, self._may_adopt = path, may_adopt
        self._lock: int | None = None

    @property
    def file(self) -> Path:
        return self._path / _FILE_NAME

    @classmethod
    def of_router(cls, state: Path, host: str, http_port: int, grpc_port: int) -> "SqliteFolder":
        name = f"{host.replace('/', '-')}_{http_port}_{grpc_port}"
        return cls(state / "routers" / name, may_adopt=True)

    def acquire(self) -> None:
        """Create the folder if needed, and lock it for this process. Raises OSError."""
        if self._lock is not None:
            if self._path.exists() and os.path.samestat(os.fstat(self._lock), self._path.stat()):
                return
            self.release()
        if self._may_adopt and not self._path.exists():
            self._adopt()
        while self._lock is None:
            for folder in (*reversed(self._path.parents), self._path):
                if not folder.exists():
                    folder.mkdir(mode=0o700, exist_ok=True)
            self._lock = _lock(self._path)
            if self._lock is None:
                if not (self._may_adopt and self._path.name.endswith("_0_0")):
                    raise OSError(errno.EBUSY, "another router is using it")
                # Several routers can run with both ports set to 0.
                self._path = self._path.with_name(f"+{self._path.name}")
        self._may_adopt = False

    def release(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def _adopt(self) -> None:
        host, *ports = self._path.name.rsplit("_", 2)

        def likeness(folder: Path) -> tuple[int, bool]:
            other_host, *others = folder.name.rsplit("_", 2)
            shared = sum(a == b != "0" for a, b in zip(ports, others, strict=True))
            return shared, other_host == host

        for folder in sorted(self._path.parent.glob("*_*_*"), key=likeness, reverse=True):
            if not likeness(folder)[0]:
                return
            if not folder.is_dir() or (lock := _lock(folder)) is None:
                continue
            try:
                folder.rename(self._path)
            finally:
                os.close(lock)
            return


def _lock(folder: Path) -> int | None:
    """Return a descriptor that holds the folder's lock, or None if another process holds it."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as problem:
        os.close(descriptor)
        if isinstance(problem, BlockingIOError):
            return None
        raise
    return descriptor
