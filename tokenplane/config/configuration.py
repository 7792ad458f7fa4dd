"""The effective settings of one command, merged from flags, variables and the config file."""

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
    """A command's settings. `config.get(FacadeSettings)` returns one struct of them."""

    def __init__(
        self,
        command: Command,
        given: Mapping[str, object],
        overrides: Mapping[str, object] | None = None,
    ) -> None:
        self.command = command
        #: The settings that were set explicitly, by key. All others have their defaults.
        self.given = given
        #: The part of `given` that came from flags and variables, which a reload cannot change.
        self.overrides = overrides or {}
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
        inherited: Mapping[str, object] | None = None,
    ) -> Self:
        """Read the settings. Flags override variables, and variables override the config file.

        A supervised child reads neither variables nor the file. It uses the settings `inherited`
        from its parent instead.
        """
        overrides = read_flags(command, words)
        if inherited is None:
            overrides = read_variables(command, environment) | overrides
        return cls._merge(command, overrides, inherited)

    def reread(self, inherited: Mapping[str, object] | None = None) -> Self:
        """Return the settings with the current config file, or with newly inherited values."""
        return self._merge(self.command, self.overrides, inherited)

    @classmethod
    def _merge(
        cls,
        command: Command,
        overrides: Mapping[str, object],
        inherited: Mapping[str, object] | None,
    ) -> Self:
        base: dict[str, object] = {}
        if inherited is not None:
            keys = inherited.keys() & command.options.keys()
            base = {key: command.options[key].convert(inherited[key], key) for key in keys}
        elif path := overrides.get("config"):
            base = read_config_file(command, str(path))
        return cls(command, {**base, **overrides}, overrides)

    def value(self, key: str) -> object:
        return self.given.get(key, self.command.options[key].default)

    def get(self, struct: type[Settings]) -> Settings:
        group = next(group for group in self.command.groups if group.struct is struct)
        keys = [option.key for option in group.options if option.key in self.given]
        try:
            return struct(**{key: self.given[key] for key in keys})
        except ValueError as problem:
            raise UsageError(str(problem)) from None

    def validate(self) -> None:
        """Run the structs' checks that span several settings. Raises UsageError."""
        for group in self.command.groups:
            self.get(group.struct)

    def redacted(self) -> dict[str, object]:
        """Return every setting's value, with secrets hidden."""
        return {key: option.shown(self.value(key)) for key, option in self.command.options.items()}
