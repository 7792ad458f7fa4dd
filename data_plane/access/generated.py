"""Secrets that a router generates in its state folder when the operator has set none.

Configuring API keys implies that callers do not trust each other. Neither the admin routes nor the
engine port may then stay open, since an engine sees every team's prompts. All processes that share
a state folder get the same secrets, and the same user's commands and engines read them from there.
"""

import contextlib
import fcntl
import os
import secrets
import stat
from pathlib import Path

from msgspec.structs import replace

from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError
from data_plane.runtime.state_folder import state_folder

ADMIN_SECRET, ENGINE_SECRET = "admin-secret", "engine-secret"


def with_generated_secrets(
    settings: AccessSettings, *, has_issued_keys: bool = False
) -> AccessSettings:
    """Fill in the secrets that are required when clients need API keys. Raises StartupError."""
    if not (settings.requires_key or has_issued_keys):
        return settings

    def generated(name: str) -> str:
        path = state_folder(settings.state_dir) / name
        try:
            return read_or_create(path, secrets.token_urlsafe(32))
        except OSError as problem:
            raise StartupError(
                f"API keys require an {name.replace('-', ' ')}, but {path} cannot be used "
                f"({problem.strerror}); set --{name} or --state-dir"
            ) from None

    # --insecure admits engines from other machines, which could not read a generated secret.
    admits_engines = settings.engine_secret or settings.insecure
    return replace(
        settings,
        admin_secret=settings.admin_secret or generated(ADMIN_SECRET),
        engine_secret=settings.engine_secret if admits_engines else generated(ENGINE_SECRET),
    )


def read_or_create(path: Path, new: str) -> str:
    """Return the secret in an owner-only file, writing `new` if there is none. Raises OSError."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    with open(descriptor, "r+", encoding="ascii", errors="replace") as file:
        status = os.fstat(descriptor)
        if status.st_uid != os.geteuid() or status.st_mode & stat.S_IRWXO:
            raise PermissionError(0, "other users have access to it, so delete it")
        fcntl.flock(file, fcntl.LOCK_EX)  # Replicas and workers may start at the same moment.
        if existing := file.read().strip():
            return existing
        file.write(f"{new}\n")
        file.flush()
        os.fsync(descriptor)
        return new


def find_generated(name: str, state_dir: str) -> str:
    """Return the secret that a router on this machine generated, or "" if there is none."""
    for folder in state_folder(state_dir), state_folder():
        with contextlib.suppress(OSError, UnicodeError):
            return (folder / name).read_text("ascii").strip()
    return ""
