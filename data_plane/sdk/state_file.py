"""Persists an engine's drain, pause and weights version across restarts."""

import logging
from urllib.parse import quote

import msgspec
import xxhash

from data_plane.runtime.state_folder import state_folder

log = logging.getLogger("tokenplane.engine")


class SavedState(msgspec.Struct, omit_defaults=True):
    """The file format. Later releases may add fields, but must keep reading these."""

    drained: bool = False
    drain_reason: str = ""
    paused: bool = False
    # The weights version set by a command, and the one that the engine was started with. Restarting
    # with a different version overrides the command.
    weights_version: str | None = None
    started_with: str = ""
    #: The `Label.identities` and `Label.instance` of that version. Release 0.2.0 wrote neither.
    weights_identities: dict[str, str] = {}
    instance: str = ""


class StateFile:
    def __init__(self, folder: str, name: str) -> None:
        stem = f"{quote(name, safe='')[:100]}-{xxhash.xxh32_hexdigest(name.encode())}"
        self._path = state_folder(folder) / f"{stem}.json"

    def read(self) -> SavedState:
        try:
            return msgspec.json.decode(self._path.read_bytes(), type=SavedState)
        except FileNotFoundError:
            return SavedState()
        except (OSError, msgspec.DecodeError) as problem:
            log.warning("ignoring %s: %s", self._path, problem)
            return SavedState()

    def write(self, state: SavedState) -> None:
        try:
            if state == SavedState():
                self._path.unlink(missing_ok=True)
                return
            self._path.parent.mkdir(parents=True, exist_ok=True)
            temporary = self._path.with_suffix(".new")
            temporary.write_bytes(msgspec.json.encode(state))
            temporary.replace(self._path)
        except OSError as problem:
            log.warning(
                "the engine's state will not survive a restart (%s); set --state-dir", problem
            )
