"""Hot reload: applies a changed config file or changed certificates to a running process.

A reload has two phases. Every subscriber first validates the new settings, and only then does each
one commit them, so an invalid file changes nothing. If a commit fails all the same, the earlier
settings are restored. No failure of a reload ends the process. A setting that is not declared
`RELOADABLE` keeps its old value and is reported as needing a restart.

A supervised child gets its settings from its parent, and watches only the certificate files itself.
"""

import asyncio
import contextlib
import copy
import logging
import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from msgspec import Struct

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.runtime.options import reloadable_keys
from data_plane.wire.presence import Presence
from tokenplane.app.parent_pipe import Parent
from tokenplane.config.config_file import MAX_FILE_BYTES, read_text
from tokenplane.config.configuration import Configuration
from tokenplane.config.truncation import check_ending, is_being_written
from tokenplane.v1.process_pb2 import ConfigState

log = logging.getLogger("tokenplane.config")

#: Takes the new settings and the changed keys. Raises StartupError if they are invalid, and
#: otherwise returns the function that commits them.
Prepare: TypeAlias = Callable[[Configuration, set[str]], Callable[[], None]]

# A changed file is read only after two polls agree, so that a half-written one is skipped.
_POLL_SECONDS = 0.5
# Some programs keep a file open after they have written it, so the wait for a writer is limited.
_WRITER_SECONDS = 30.0
_MAX_ERROR_CHARACTERS = 2000
_TLS_FILES = {"tls_cert", "tls_key", "tls_ca", "tls_client_ca"}
_CERTIFICATE_FILES = {*_TLS_FILES, "upstream_tls_ca", "upstream_tls_cert", "upstream_tls_key"}
_CREDENTIALS = {"api_key", "engine_secret", "admin_secret"}


class Reloader:
    def __init__(self, config: Configuration, presence: Presence, parent: Parent | None) -> None:
        """Raises StartupError if the keys, secrets or certificates are invalid."""
        self._presence, self._parent = presence, parent
        self._config_path = "" if parent else str(config.given.get("config", ""))
        #: The settings that are in effect.
        self.config = config
        # The settings that were read last. Their files are watched even if they were rejected.
        self._last_read = config
        self._applied_stamps = self._file_stamps()
        self.access = Access(config.get(AccessSettings), generate=True)
        #: Called with the changed keys after each reload that changed something.
        self.on_change: list[Callable[[set[str]], None]] = []
        self._subscribers: list[tuple[set[str], Prepare]] = []
        self._is_requested = asyncio.Event()

    def subscribe(self, structs: Collection[type[Struct]], prepare: Prepare) -> None:
        """Call `prepare` whenever a reloadable setting of one of these structs changes."""
        self._subscribers.append((reloadable_keys(*structs), prepare))

    def request_reload(self) -> None:
        """Reload now, whether or not a file has changed."""
        self._is_requested.set()

    async def watch(self) -> None:
        attempted = current = self._applied_stamps
        changed_at = time.monotonic()
        while True:
            interval = _POLL_SECONDS if current else None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_requested.wait(), interval)
            previous, current = current, self._file_stamps()
            if current != previous:
                changed_at = time.monotonic()
            is_settled = current != attempted and current == previous
            if self._is_requested.is_set() or (
                is_settled and not await self._has_writer(changed_at)
            ):
                self._is_requested.clear()
                attempted = current
                await self._reload(current)

    async def _has_writer(self, changed_at: float) -> bool:
        if not self._config_path or time.monotonic() - changed_at > _WRITER_SECONDS:
            return False
        return await asyncio.to_thread(is_being_written, self._config_path)

    async def _reload(self, stamps: Mapping[str, object]) -> None:
        state = ConfigState()
        try:
            # Parsing ten thousand API keys on the event loop would stall the open streams.
            config, access, needs_restart = await asyncio.to_thread(self._read)
            if self._file_stamps().get("config") != stamps.get("config"):
                return  # The file changed while it was read. A later poll reads it again.
            rewritten = {
                key
                for key in _CERTIFICATE_FILES
                if stamps.get(key) != self._applied_stamps.get(key)
            }
            changed = _changed_keys(config, self.config) | (rewritten - needs_restart)
            self._apply(config, access, changed)
        except Exception as problem:
            is_expected = isinstance(problem, StartupError)
            # Another exception's message could quote a secret, so only the log gets it.
            why = str(problem) if is_expected else f"a value caused {type(problem).__name__}"
            state.error = why[:_MAX_ERROR_CHARACTERS].encode(errors="replace").decode()
            message = "reload failed; keeping the earlier settings: %s"
            log.error(message, state.error, exc_info=not is_expected)
        else:
            self.config, self._applied_stamps = config, dict(stamps)
            state.needs_restart.extend(sorted(needs_restart))
            if needs_restart:
                keys = ", ".join(state.needs_restart)
                log.warning("these settings take effect only after a restart: %s", keys)
            log.info("reloaded the settings; changed: %s", ", ".join(sorted(changed)) or "none")
            for callback in self.on_change if changed else ():
                with _logging_errors("cannot announce the new settings"):
                    callback(changed)
        self._presence.set_config(state)

    def _apply(self, config: Configuration, access: Access, changed: set[str]) -> None:
        """Commit the settings in all subscribers, or raise and leave them in none."""
        subscribers = [prepare for keys, prepare in self._subscribers if changed & keys]
        if changed & reloadable_keys(AccessSettings):
            earlier = copy.copy(self.access)
            subscribers.insert(
                0, lambda new, _: partial(self.access.adopt, access if new is config else earlier)
            )
        commits = [prepare(config, changed) for prepare in subscribers]
        for count, commit in enumerate(commits, 1):
            try:
                commit()
            except Exception:
                for prepare in subscribers[:count]:
                    with _logging_errors("cannot restore an earlier setting"):
                        prepare(self.config, changed)()
                raise

    def _read(self) -> tuple[Configuration, Access, set[str]]:
        """Return the settings to apply, their credentials, and the keys that need a restart."""
        old = self.config
        if self._config_path:
            _require_small_file("the config file", self._config_path)
        self._last_read = new = old.reread(self._parent.settings if self._parent else None)
        new.validate()
        for key in _CERTIFICATE_FILES & new.given.keys():
            _require_small_file(key, str(new.given[key]))
        changed = _changed_keys(new, old)
        for key in changed & _CREDENTIALS:
            if not new.value(key):
                raise StartupError(f"removing {key} would disable authentication; restart to do so")
        if old.given.get("team") and not new.get(AccessSettings).requires_key:
            raise StartupError("removing every team would disable authentication; restart to do so")
        needs_restart = changed - new.command.reloadable_keys
        # Certificates can be replaced, but TLS itself cannot be turned on or off.
        if any(bool(new.value(key)) != bool(old.value(key)) for key in changed & _TLS_FILES):
            needs_restart |= changed & _TLS_FILES
        given = {key: value for key, value in new.given.items() if key not in needs_restart}
        given |= {key: old.given[key] for key in needs_restart & old.given.keys()}
        config = Configuration(new.command, given, new.overrides)
        access = Access(settings := config.get(AccessSettings), generate=True)
        if (path := self._config_path) and changed & {"api_key", "team", "subject"}:
            check_ending(path, read_text(path), old.get(AccessSettings), settings)
        return config, access, needs_restart

    def _file_stamps(self) -> dict[str, object]:
        """Identify each watched file's version. This also detects Kubernetes' symlink swaps."""
        stamps: dict[str, object] = {}
        for key in _CERTIFICATE_FILES if self._parent else ("config", *_CERTIFICATE_FILES):
            if path := self._last_read.given.get(key):
                try:
                    info = os.stat(os.path.expanduser(str(path)))
                    stamps[key] = info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
                except (OSError, ValueError):
                    stamps[key] = path
        return stamps


@contextlib.contextmanager
def _logging_errors(message: str) -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception(message)


def _require_small_file(what: str, path: str) -> None:
    """Refuse a pipe or a device, which could block its reader or never end."""
    try:
        info = os.stat(os.path.expanduser(path))
    except OSError:
        return  # The file's reader reports this.
    if not stat.S_ISREG(info.st_mode) or info.st_size > MAX_FILE_BYTES:
        limit = f"{MAX_FILE_BYTES >> 20} MiB"
        raise StartupError(f"{what} {path} must be a regular file of at most {limit}")


def _changed_keys(new: Configuration, old: Configuration) -> set[str]:
    return {key for key in new.command.options if new.value(key) != old.value(key)}
