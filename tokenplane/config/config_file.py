"""Reads settings from the TOML config file.

A top-level key applies to every command that has it. A table named after a command, such as
[serve], applies only to that command and overrides the top level.
"""

import json
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path

from data_plane.access.callers import KEY_FIELDS
from data_plane.runtime.options import UsageError, suggestion
from tokenplane.config.commands import FIRST_WORDS, Command, known_keys

FORMAT_VERSION = 1
MAX_FILE_BYTES = 8 << 20
# tomllib needs about a kilobyte for each table, and each bracket or dot can open one. Its time and
# memory for a dotted key are quadratic.
_MAX_TABLES, _MAX_KEY_PARTS = 200_000, 16
_KEY_PART = r"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_DEEP_KEY = re.compile(rf"(?:{_KEY_PART}){{{_MAX_KEY_PARTS}}}[=\]]")


def read_config_file(command: Command, path: str) -> dict[str, object]:
    """Return the file's settings for a command. Raises UsageError."""
    try:
        return _read_settings(command, path)
    except RecursionError:
        raise UsageError(f"{path} has a value that is nested too deeply") from None
    except (ValueError, OverflowError):  # ValueError is Python's limit of 4,300 digits.
        raise UsageError(f"{path} has a number that is too large") from None


def _read_settings(command: Command, path: str) -> dict[str, object]:
    document = _parse(path)
    _check_version(document.pop("version", FORMAT_VERSION), path)
    tables = {
        name: document.pop(name) for name in FIRST_WORDS if isinstance(document.get(name), dict)
    }
    values = _entries(document, known_keys(), path)
    for name, table in tables.items():
        assert isinstance(table, dict)
        entries = _entries(table, known_keys(name), f"{path}, [{name}]")
        if name == command.first_word:
            values |= entries
    return {
        key: command.options[key].convert(value, f"{path}: {key}")
        for key, value in values.items()
        if key in command.options and not command.options[key].flag_only
    }


def read_text(path: str) -> str:
    """Return the file's text, with Unix line endings. Raises UsageError."""
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise UsageError(f"the config file {path} is larger than {MAX_FILE_BYTES >> 20} MiB")
        text = raw.decode(json.detect_encoding(raw))
    except OSError as problem:
        raise UsageError(f"cannot read the config file {path}: {problem.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path} is neither UTF-8 nor UTF-16; save it as UTF-8") from None
    # Concatenated files can have a byte order mark in the middle, or a DOS end-of-file character.
    return re.sub(r"\r\n?", "\n", text.replace("\ufeff", "")).rstrip("\x1a")


def _parse(path: str) -> dict[str, object]:
    text = read_text(path)
    if sum(map(text.count, "[{.")) > _MAX_TABLES:
        raise UsageError(f"{path} has over {_MAX_TABLES:,} brackets and dots")
    if _DEEP_KEY.search(text):
        raise UsageError(f"{path} has a key with over {_MAX_KEY_PARTS} dotted parts")
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as problem:
        raise UsageError(f"{path} is not valid TOML: {problem}") from None
    _check_integers(document)
    return document


def _check_integers(value: object) -> None:
    """Enforce TOML's 64-bit range, which tomllib does not. A larger value could overflow in use."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_integers(item)
    elif isinstance(value, int) and value.bit_length() > 63:
        raise OverflowError


def _check_version(version: object, path: str) -> None:
    number = int(str(version)) if str(version).isdecimal() else 0
    if number < 1:
        raise UsageError(
            f"{path}: version must be the file's format version; write version = {FORMAT_VERSION}"
        )
    if number > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {number}, and this Tokenplane reads up to "
            f"{FORMAT_VERSION}; upgrade Tokenplane"
        )


def _entries(table: Mapping[str, object], known: set[str], where: str) -> dict[str, object]:
    entries: dict[str, object] = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key == "config":
            raise UsageError(f"{where}: a config file cannot include another; remove config")
        if key not in known:
            raise UsageError(f"{where}: {_unknown_key_message(written, value, known)}")
        if key in entries:
            raise UsageError(f"{where}: {key} is set twice; remove one")
        entries[key] = _key_specs(value, where) if key == "api_key" else value
    return entries


def _unknown_key_message(key: str, value: object, known: set[str]) -> str:
    if key in known_keys() or key == "version":
        return f"this command has no setting {key}; move it above the first table"
    if isinstance(value, dict):
        hint = suggestion(key, FIRST_WORDS) or "; tables are named after commands, such as [serve]"
        return f"unknown table {key!r}{hint}"
    return f"unknown setting {key!r}{suggestion(key, {*known, 'version'})}"


def _key_specs(value: object, where: str) -> list[object]:
    """Convert `[[api_key]]` tables to the `name=...,key=...` syntax of --api-key."""
    specs = []
    for entry in value if isinstance(value, list) else [value]:
        if isinstance(entry, dict):
            if any("," in str(field) for field in entry.values()):
                raise UsageError(f"{where}: the values of an api_key table cannot contain a comma")
            if misplaced := sorted(entry.keys() & known_keys() - set(KEY_FIELDS)):
                raise UsageError(
                    f"{where}: {misplaced[0]} is inside an api_key table; move it above the table"
                )
            entry = ",".join(f"{name.replace('-', '_')}={field}" for name, field in entry.items())
        specs.append(entry)
    return specs
