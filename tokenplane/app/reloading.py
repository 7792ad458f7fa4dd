"""Putting a changed config file, or changed certificates, in force while a process runs.

Everything is checked before anything is changed, so a bad file changes nothing. A child process
gets its settings from its parent, and watches only the certificates itself.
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

#: Is given the new settings and the keys that have changed. It raises StartupError, or gives what
#: puts them in force.
Prepare: TypeAlias = Callable[[Configuration, set[str]], Callable[[], None]]

# A file counts once it has looked the same twice, so one that is being written is not read.
_LOOK_SECONDS = 0.5
_TLS_FILES = ("tls_cert", "tls_key", "tls_ca", "tls_client_ca")
_FILES = (*_TLS_FILES, "upstream_tls_ca", "upstream_tls_cert", "upstream_tls_key")
_SECRETS = ("api_key", "engine_secret", "admin_secret")


class Reloader:
    def __init__(self, config: Configuration, presence: Presence, parent: Parent | None) -> None:
        """Raises StartupError."""
        self._presence, self._parent = presence, parent
        #: The settings that are in force.
        self.config = self._latest = config
        self._loaded = self._stamps()
        self.access = Access(config.get(AccessSettings), generate=True)
        #: Told of the keys of each change that has been made.
        self.on_change: list[Callable[[set[str]], None]] = []
        self._parts: list[tuple[Collection[str], Prepare]] = []
        self._is_asked = asyncio.Event()

    def subscribe(self, structs: Collection[type[Struct]], prepare: Prepare) -> None:
        """Call `prepare` whenever a reloadable setting of one of these structs changes."""
        self._parts.append((reloadable_keys(*structs), prepare))

    def ask(self) -> None:
        """Read the files now, changed or not."""
        self._is_asked.set()

    async def watch(self) -> None:
        tried = seen = self._loaded
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_asked.wait(), _LOOK_SECONDS if seen else None)
            before, seen = seen, self._stamps()
            if self._is_asked.is_set() or tried != seen == before:
                self._is_asked.clear()
                tried = seen
                await self._reload(seen)

    async def _reload(self, stamps: Mapping[str, object]) -> None:
        state = ConfigState()
        try:
            # Ten thousand keys take long enough to hold up the streams.
            config, access, waiting = await asyncio.to_thread(self._read)
            changed = _differences(config, self.config)
            changed |= {x for x in _FILES if stamps.get(x) != self._loaded.get(x)} - waiting
            commits = [
                prepare(config, changed) for keys, prepare in self._parts if changed & {*keys}
            ]
            if changed & reloadable_keys(AccessSettings):
                self.access.adopt(access)
            for commit in commits:
                commit()
        except StartupError as problem:
            state.error = str(problem).encode(errors="replace").decode()
            log.error("the earlier settings stay in force: %s", problem)
        else:
            self.config, self._loaded = config, dict(stamps)
            state.needs_restart.extend(sorted(waiting))
            if waiting:
                log.warning("these count only after a restart: %s", ", ".join(sorted(waiting)))
            log.info("read the settings again; changed: %s", ", ".join(sorted(changed)) or "none")
            for callback in self.on_change if changed else ():
                callback(changed)
        self._presence.set_config(state)

    def _read(self) -> tuple[Configuration, Access, set[str]]:
        """Also gives the keys that need a restart. They keep their old values."""
        old = self.config
        self._latest = new = old.read_again(self._parent.settings if self._parent else None)
        for group in new.command.groups:
            new.get(group.struct)
        changed = _differences(new, old)
        for key in changed & {*_SECRETS}:
            if not new.value(key):
                raise StartupError(
                    f"without {key}, anyone would be let in; only a restart does that"
                )
        waiting = changed - new.command.reloadable_keys
        if any(bool(new.value(key)) != bool(old.value(key)) for key in changed & {*_TLS_FILES}):
            waiting |= changed & {*_TLS_FILES}  # TLS itself cannot be turned on or off.
        given = {key: value for key, value in new.given.items() if key not in waiting}
        given |= {key: old.given[key] for key in waiting & old.given.keys()}
        config = Configuration(new.command, given, new.fixed)
        return config, Access(config.get(AccessSettings), generate=True), waiting

    def _stamps(self) -> dict[str, object]:
        """These change with a file, also if a link to it is swapped, as Kubernetes does."""
        stamps: dict[str, object] = {}
        for key in _FILES if self._parent else ("config", *_FILES):
            if path := self._latest.given.get(key):
                try:
                    found = os.stat(os.path.expanduser(str(path)))
                    stamps[key] = found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
                except (OSError, ValueError):
                    stamps[key] = path
        return stamps


def _differences(new: Configuration, old: Configuration) -> set[str]:
    return {key for key in new.command.options if new.value(key) != old.value(key)}
