"""Reading and changing the settings of a running replica."""

import difflib
from collections.abc import Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from control_plane.plane import ControlPlane
from data_plane.contract.failure import Failure
from data_plane.runtime.options import UsageError, options_of

# These were applied to each engine when it attached.
_FIXED = ("heartbeat_timeout", "served_model_name", "splitwise")

Settings = TypeVar("Settings", bound=msgspec.Struct)


def changeable(plane: ControlPlane) -> list[str]:
    return sorted(_in_force(plane).keys() - _FIXED)


def shown(plane: ControlPlane, at_start: Mapping[str, object]) -> dict[str, str]:
    values = {**at_start, **_in_force(plane)}
    return {key: msgspec.json.encode(value).decode() for key, value in values.items()}


def change(plane: ControlPlane, typed: Mapping[str, str]) -> None:
    """Apply all of the values or, with a Failure, none."""
    values = {key.lstrip("-").replace("-", "_"): value for key, value in typed.items()}
    known = changeable(plane)
    for key in values.keys() - known:
        close = difflib.get_close_matches(key, known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"these can: {', '.join(known)}"
        raise Failure.invalid(f"{key[:100]!r} cannot be changed while running; {hint}", key[:100])
    control = _changed(plane.settings, values)
    plane.scheduler.configure(_changed(plane.scheduler.settings, values))
    plane.settings = control


def _in_force(plane: ControlPlane) -> dict[str, object]:
    return asdict(plane.settings) | asdict(plane.scheduler.settings)


def _changed(settings: Settings, values: Mapping[str, str]) -> Settings:
    try:
        changes = {
            option.key: option.convert(values[option.key], option.key)
            for option in options_of(type(settings))
            if option.key in values
        }
    except UsageError as problem:
        raise Failure.invalid(f"bad value: {problem}", problem.key) from None
    return replace(settings, **changes)
