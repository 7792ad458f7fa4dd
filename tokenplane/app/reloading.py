"""Hot reload: applies a changed config file or changed certificates to a running process.

A reload has two phases. Every subscriber first validates the new settings, and only then does each
one commit them, so an invalid file changes nothing. A setting that is not declared `RELOADABLE`
keeps its old value and is reported as needing a restart.

A supervised child gets its settings from its parent, and watches only the certificate files itself.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Callable, Collection, Mapping
from typing import TypeAlias

from msgspec import Struct

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.runtime.options import reloadable_keys
from data_plane.wire.presence import Presence
from tokenplane.app.parent_pipe import Parent
from tokenplane.config.configuration import Configuration
from tokenplane.v1.process_pb2 import ConfigState

log = logging.getLogger("tokenplane.config")

#: Takes the new settings and the changed keys. Raises StartupError if they are invalid, and
#: otherwise returns the function that commits them.
Prepare: TypeAlias = Callable[[Configuration, set[str]], Callable[[], None]]

# A changed file is read only after two polls agree, so that a half-written one is skipped.
_POLL_SECONDS = 0.5
_TLS_FILES = {"tls_cert", "tls_key", "tls_ca", "tls_client_ca"}
_CERTIFICATE_FILES = {*_TLS_FILES, "upstream_tls_ca", "upstream_tls_cert", "upstream_tls_key"}
_CREDENTIALS = {"api_key", "engine_secret", "admin_secret"}


class Reloader:
    def __init__(self, config: Configuration, presence: Presence, parent: Parent | None) -> None:
        """Raises StartupError if the keys, secrets or certificates are invalid."""
        self._presence, self._parent = presence, parent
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
        while True:
            interval = _POLL_SECONDS if current else None
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_requested.wait(), interval)
            previous, current = current, self._file_stamps()
            if self._is_requested.is_set() or (current != attempted and current == previous):
                self._is_requested.clear()
                attempted = current
                await self._reload(current)

    async def _reload(self, stamps: Mapping[str, object]) -> None:
        state = ConfigState()
        try:
            # Parsing ten thousand API keys on the event loop would stall the open streams.
            config, access, needs_restart = await asyncio.to_thread(self._read)
            rewritten = {
                key
                for key in _CERTIFICATE_FILES
                if stamps.get(key) != self._applied_stamps.get(key)
            }
            changed = _changed_keys(config, self.config) | (rewritten - needs_restart)
            commits = [
                prepare(config, changed) for keys, prepare in self._subscribers if changed & keys
            ]
            if changed & reloadable_keys(AccessSettings):
                self.access.adopt(access)
            for commit in commits:
                commit()
        except StartupError as problem:
            state.error = str(problem).encode(errors="replace").decode()
            log.error("reload failed; keeping the earlier settings: %s", problem)
        else:
            self.config, self._applied_stamps = config, dict(stamps)
            state.needs_restart.extend(sorted(needs_restart))
            if needs_restart:
                keys = ", ".join(state.needs_restart)
                log.warning("these settings take effect only after a restart: %s", keys)
            log.info("reloaded the settings; changed: %s", ", ".join(sorted(changed)) or "none")
            for callback in self.on_change if changed else ():
                callback(changed)
        self._presence.set_config(state)

    def _read(self) -> tuple[Configuration, Access, set[str]]:
        """Return the settings to apply, their credentials, and the keys that need a restart."""
        old = self.config
        self._last_read = new = old.reread(self._parent.settings if self._parent else None)
        new.validate()
        changed = _changed_keys(new, old)
        for key in changed & _CREDENTIALS:
            if not new.value(key):
                raise StartupError(f"removing {key} would disable authentication; restart to do so")
        needs_restart = changed - new.command.reloadable_keys
        # Certificates can be replaced, but TLS itself cannot be turned on or off.
        if any(bool(new.value(key)) != bool(old.value(key)) for key in changed & _TLS_FILES):
            needs_restart |= changed & _TLS_FILES
        given = {key: value for key, value in new.given.items() if key not in needs_restart}
        given |= {key: old.given[key] for key in needs_restart & old.given.keys()}
        config = Configuration(new.command, given, new.overrides)
        return config, Access(config.get(AccessSettings), generate=True), needs_restart

    def _file_stamps(self) -> dict[str, object]:
        """Identify each watched file's version. This also detects Kubernetes' symlink swaps."""
        stamps: dict[str, object] = {}
        for key in _CERTIFICATE_FILES if self._parent else ("config", *_CERTIFICATE_FILES):
            if path := self._last_read.given.get(key):
                try:
                    stat = os.stat(os.path.expanduser(str(path)))
                    stamps[key] = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
                except (OSError, ValueError):
                    stamps[key] = path
        return stamps


def _changed_keys(new: Configuration, old: Configuration) -> set[str]:
    return {key for key in new.command.options if new.value(key) != old.value(key)}
