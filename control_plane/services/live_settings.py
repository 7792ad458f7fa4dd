"""Reads and changes the settings of a running replica."""

import contextlib
import difflib
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import msgspec
from msgspec.structs import asdict

from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.store.changes import Changes, Edit
from data_plane.contract.failure import Failure
from data_plane.runtime.options import Option, UsageError, options_of, reloadable_keys

Settings = TypeVar("Settings", bound=msgspec.Struct)

_KIND = "setting"


def changeable() -> list[str]:
    return sorted(reloadable_keys(ControlSettings, RoutingSettings))


class LiveSettings:
    """The settings in effect: the configured ones, and on top of them those changed by RPC."""

    def __init__(
        self, plane: ControlPlane, changes: Changes, at_start: Mapping[str, object]
    ) -> None:
        """`at_start` supplies the values of the settings that RPCs cannot change."""
        self._plane, self._changes, self._at_start = plane, changes, at_start
        self._configured = _current(plane)
        changes.subjects[_KIND] = self

    def shown(self) -> dict[str, str]:
        """Every setting's current value as JSON."""
        values = {**self._at_start, **_current(self._plane)}
        return {key: msgspec.json.encode(value).decode() for key, value in values.items()}

    async def change(self, typed: Mapping[str, str]) -> list[str]:
        """Store and apply all values, or none and raise Failure. Returns the changed keys."""
        texts = {key.lstrip("-").replace("-", "_"): value for key, value in typed.items()}
        values, before = self._parse(texts), _current(self._plane)
        edits = {
            key: Edit(
                None if values[key] == self._configured[key] else text,
                f"{key} was set to {textwrap.shorten(text, 100) or 'nothing'}",
            )
            for key, text in texts.items()
        }
        await self._changes.make(_KIND, edits)
        return [key for key, value in values.items() if value != before[key]]

    def prepare_reload(self, values: Mapping[str, object]) -> Callable[[], None]:
        """Validate newly configured values, and return what applies them. Raises UsageError."""
        apply = self._prepare(values)

        def commit() -> None:
            apply()
            self._configured |= values
            self._changes.configuration_changed()

        return commit

    def configured_value(self, name: str) -> str:
        return msgspec.json.encode(self._configured.get(name)).decode()

    def prepare_changes(self, values: Mapping[str, str | None]) -> Callable[[], None]:
        parsed = self._parse(values)
        with _as_failure():
            return self._prepare(parsed)

    def _parse(self, texts: Mapping[str, str | None]) -> dict[str, object]:
        known = changeable()
        for key in texts.keys() - known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"these can: {', '.join(known)}"
            why = f"{key[:100]!r} cannot be changed while running; {hint}"
            raise Failure.invalid(why, key[:100])
        options = {x.key: x for x in (*options_of(ControlSettings), *options_of(RoutingSettings))}
        with _as_failure():
            return {
                key: self._configured[key] if text is None else _value_of(options[key], text)
                for key, text in texts.items()
            }

    def _prepare(self, values: Mapping[str, object]) -> Callable[[], None]:
        plane = self._plane
        control = _changed(plane.settings, values)
        routing = _changed(plane.scheduler.settings, values)

        def commit() -> None:
            plane.scheduler.configure(routing)
            plane.settings = control

        return commit


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except UsageError as problem:
        raise Failure.invalid(f"bad value: {problem}", problem.key) from None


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
