"""Creates the backend that `--store` names."""

from pathlib import Path

from control_plane.store.backends.backend import Backend
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.backends.sqlite import SqliteBackend
from control_plane.store.backends.sqlite_folder import SqliteFolder
from data_plane.contract.failure import StartupError


def new_backend(store: str, default_folder: SqliteFolder | None) -> Backend:
    """Without a `default_folder`, the default is memory. Raises StartupError."""
    if store in ("", "sqlite") and default_folder:
        return SqliteBackend(default_folder)
    if store in ("", "sqlite", "memory"):
        return MemoryBackend()
    if store.startswith("sqlite:"):
        folder = Path(store.removeprefix("sqlite:")).expanduser().absolute()
        return SqliteBackend(SqliteFolder(folder))
    try:
        from control_plane.store.backends.valkey import ValkeyBackend
    except ModuleNotFoundError:
        raise StartupError("--store needs the extra `store`: install tokenplane[store]") from None
    return ValkeyBackend(store)
