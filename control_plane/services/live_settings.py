"""Reads and changes the settings of a running replica."""

import contextlib
import difflib
from collections.abc import Callable, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import asdict

from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.runtime.options import Option, UsageError, options_of, reloadable_keys

Settings = TypeVar("Settings", bound=msgspec.Struct)


def changeable() -> list[str]:
    return sorted(reloadable_keys(ControlSettings, RoutingSettings))


def shown(plane: ControlPlane, at_start: Mapping[str, object]) -> dict[str, str]:
    """Every setting's current value as JSON. `at_start` supplies those that cannot change."""
    values = {**at_start, **_current(plane)}
    return {key: msgspec.json.encode(value).decode() for key, value in values.items()}


def change(plane: ControlPlane, typed: Mapping[str, str]) -> list[str]:
    """Apply all of the values, or none and raise Failure. Returns the keys that changed."""
    texts = {key.lstrip("-").replace("-", "_"): value for key, value in typed.items()}
    known, before = changeable(), _current(plane)
    for key in texts.keys() - known:
        close = difflib.get_close_matches(key, known, 1)
        hint = f"did you mean {close[0]!r}?" if close else f"these can: {', '.join(known)}"
        raise Failure.invalid(f"{key[:100]!r} cannot be changed while running; {hint}", key[:100])
    options = (*options_of(ControlSettings), *options_of(RoutingSettings))
    try:
        values = {x.key: _value_of(x, texts[x.key]) for x in options if x.key in texts}
        prepare(plane, values)()
    except UsageError as problem:
        raise Failure.invalid(f"bad value: {problem}", problem.key) from None
    return [key for key, value in values.items() if value != before[key]]


def prepare(plane: ControlPlane, values: Mapping[str, object]) -> Callable[[], None]:
    """Validate `values`, and return a function that applies them. Raises UsageError."""
    control, routing = _changed(plane.settings, values), _changed(plane.scheduler.settings, values)

    def commit() -> None:
        plane.scheduler.configure(routing)
        plane.settings = control

    return commit


def _value_of(option: Option, text: str) -> object:
    """Tables may also be JSON, so that a client can edit what `shown` gave it and send it back."""
    given: object = text
    if option.table:
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            given = msgspec.json.decode(text)
    return option.convert(given, option.key)


def _current(plane: ControlPlane) -> dict[str, object]:
    return asdict(plane.settings) | asdict(plane.scheduler.settings)


def _changed(settings: Settings, values: Mapping[str, object]) -> Settings:
    try:
        return type(settings)(
            **asdict(settings) | {k: values[k] for k in values.keys() & asdict(settings).keys()}
        )
    except ValueError as problem:
        raise UsageError(str(problem)) from None
