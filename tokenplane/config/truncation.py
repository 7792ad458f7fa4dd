"""Detects a config file that may have been read before all of it was written.

A TOML file that is cut between two lines is still valid, so there are two checks.
`is_being_written` finds a writer that is still at work. `check_ending` covers one that has died or
cannot be seen: only a file's last table can have lost fields, so that table may not widen access by
leaving one out.
"""

import contextlib
import os
import re
import tomllib
from collections.abc import Collection
from pathlib import Path

from data_plane.access.callers import LIMITS, fields_of
from data_plane.access.settings import AccessSettings
from data_plane.runtime.options import UsageError

#: A last line that declares the file complete.
END_MARKER = "# end"
_HEADER = re.compile(r"^[ \t]*\[.*", re.MULTILINE)
_ACCESS_HEADER = re.compile(
    r"""\[\[[ \t]*(?:\w+\.)?["']?(api[_-]key|team|subject)["']?[ \t]*\]\]"""
)
_WRITE_FLAGS = os.O_WRONLY | os.O_RDWR


def is_being_written(path: str) -> bool:
    """Whether a process that is visible in Linux's /proc has the file open for writing."""
    target = os.path.realpath(os.path.expanduser(path))
    return any(_writes(process, target) for process in Path("/proc").glob("[0-9]*"))


def _writes(process: Path, target: str) -> bool:
    with contextlib.suppress(OSError):  # The process is another user's, or has exited.
        for descriptor in os.listdir(process / "fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"{process}/fd/{descriptor}") == target:
                    info = (process / "fdinfo" / descriptor).read_text()
                    flags = re.search(r"flags:\s*([0-7]+)", info)
                    if flags and int(flags[1], 8) & _WRITE_FLAGS:
                        return True
    return False


def check_ending(path: str, text: str, old: AccessSettings, new: AccessSettings) -> None:
    """Raise UsageError if the last table of a valid file lacks a field that restricts access."""
    headers = list(_HEADER.finditer(text))
    if not headers or text.rstrip().rpartition("\n")[2].strip().lower() == END_MARKER:
        return
    if not (header := _ACCESS_HEADER.match(headers[-1][0].lstrip())):
        return
    table = {k.replace("-", "_"): v for k, v in tomllib.loads(text[headers[-1].end() :]).items()}
    kind = header[1].replace("-", "_")
    restrictions = {"team": _of_team, "subject": _of_subject, "api_key": _of_key}[kind](
        table, old, new
    )
    if missing := [field for field in restrictions if field not in table]:
        raise UsageError(
            f"{path} may be cut off: its last table, [[{kind}]], has no {missing[0]}, which would "
            f'widen access; if the file is complete, add the line "{END_MARKER}" at its end'
        )


def _of_team(table: dict[str, object], old: AccessSettings, new: AccessSettings) -> Collection[str]:
    """The fields that a team is expected to have."""
    name = str(table.get("name"))
    if (team := next((each for each in old.team if each.name == name), None)) is None:
        has_keys = any(fields_of(spec).get("team") == name for spec in new.api_key)
        return ["models"] if has_keys and _restricts_models(old, new) else []
    restricts = {
        "models": team.models is not None,
        "priority": team.priority == "low",
        "weight": team.weight < 1,
        **{limit: getattr(team, limit) > 0 for limit in LIMITS},
        **{f"per_key_{limit}": getattr(team, f"per_key_{limit}") > 0 for limit in LIMITS},
    }
    return [field for field in restricts if restricts[field]]


def _of_subject(
    table: dict[str, object], old: AccessSettings, new: AccessSettings
) -> Collection[str]:
    """The fields that a JWT subject is expected to have."""
    before = (each for each in old.subject if each.name == table.get("name"))
    return [limit for subject in before for limit in LIMITS if getattr(subject, limit)]


def _of_key(table: dict[str, object], old: AccessSettings, new: AccessSettings) -> Collection[str]:
    """The fields that an API key is expected to have."""
    if old.api_key == new.api_key:
        return []
    identity = {x: str(table[x]) for x in ("name", "key", "key_sha256") if x in table}
    for key in map(fields_of, old.api_key):
        if identity.items() & key.items():
            limits = [limit for limit in LIMITS if int(key.get(limit, 0))]
            has_team = "team" in key
            is_demoted = key.get("priority", "high") != "high" and has_team
            priority = ["priority"] if is_demoted or key.get("priority") == "low" else []
            return [*(["team"] if has_team else []), *limits, *priority]
    return ["team"] if _restricts_models(old, new) else []


def _restricts_models(old: AccessSettings, new: AccessSettings) -> bool:
    return any(team.models is not None for team in (*old.team, *new.team))
