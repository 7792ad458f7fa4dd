"""Locates the folder for state that must survive a restart."""

import os
from pathlib import Path


def state_folder(state_dir: str = "") -> Path:
    """Return the value of --state-dir, or its default. The folder may not exist yet."""
    home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
    return Path(os.path.expanduser(state_dir or Path(home, "tokenplane")))
