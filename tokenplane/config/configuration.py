"""The settings of one run of one command."""

from collections.abc import Mapping, Sequence
from typing import Self, TypeVar

from msgspec import Struct

from data_plane.runtime.options import UsageError
from tokenplane.config.commands import Command
from tokenplane.config.config_file import read_config_file
from tokenplane.config.flags import read_flags
from tokenplane.config.variables import read_variables

Settings = TypeVar("Settings", bound=Struct)


class Configuration:
    def __init__(
        self,
        command: Command,
        given: Mapping[str, object],
        fixed: Mapping[str, object] | None = None,
    ) -> None:
        """`given` holds the settings that are not left to their defaults, by key."""
        self.command = command
        self.given = given
        #: Those among them that come from flags and variables.
        self.fixed = fixed or {}
        for option in command.options.values():
            if option.required and option.key not in given:
                name = option.key.upper() if option.positional else option.flag
                raise UsageError(f"tokenplane {command.name} needs {name}: {option.description}")

    @classmethod
    def load(
        cls,
        command: Command,
        words: Sequence[str],
        environment: Mapping[str, str],
        handed: Mapping[str, object] | None = None,
    ) -> Self:
        """A flag wins over a variable, and a variable over the file.

        A child process has neither of the last two: its parent has read them and `handed` them on.
        """
        fixed = read_flags(command, words)
        if handed is None:
            fixed = read_variables(command, environment) | fixed
        return cls._over(command, fixed, handed)

    def read_again(self, handed: Mapping[str, object] | None = None) -> Self:
        return self._over(self.command, self.fixed, handed)

    @classmethod
    def _over(
        cls, command: Command, fixed: Mapping[str, object], handed: Mapping[str, object] | None
    ) -> Self:
        below: dict[str, object] = {}
        if handed is not None:
            own = handed.keys() & command.options.keys()
            below = {key: command.options[key].convert(handed[key], key) for key in own}
        elif path := fixed.get("config"):
            below = read_config_file(command, str(path))
        return cls(command, {**below, **fixed}, fixed)

    def value(self, key: str) -> object:
        return self.given.get(key, self.command.options[key].default)

    def get(self, struct: type[Settings]) -> Settings:
        group = next(group for group in self.command.groups if group.struct is struct)
        keys = [option.key for option in group.options if option.key in self.given]
        try:
            return struct(**{key: self.given[key] for key in keys})
        except ValueError as problem:
            raise UsageError(str(problem)) from None

    def shown(self) -> dict[str, object]:
        """Every setting's value, with secrets hidden."""
        return {key: option.shown(self.value(key)) for key, option in self.command.options.items()}
