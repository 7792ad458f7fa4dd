"""Reads settings from the command line.

argparse is not used for two reasons. Its errors quote whatever follows a misspelt flag, which may
be a secret. And a multi-value flag would consume the URL in `attach --control-plane A B URL`; here,
a missing positional argument is taken back from the end of the last such list.
"""

import re
from collections.abc import Sequence

from data_plane.runtime.options import Option, UsageError, suggestion
from tokenplane.config.commands import COMMANDS, Command

SHORT_FLAGS = {"-o": "--output"}


def read_flags(command: Command, words: Sequence[str]) -> dict[str, object]:
    bare, groups = _split_at_flags(words)
    given: dict[str, list[str]] = {}
    positionals = command.positionals
    # In `drain --control-plane A B C`, the start of the positional list would be ambiguous,
    # so such a command takes one value for each occurrence of a flag.
    allows_lists = not any(option.repeats for option in positionals)
    last_list: list[str] = []
    for flag, values, has_equals in groups:
        option, negated = _find(command, flag)
        is_explicit = has_equals or (values and values[0].lower() in ("true", "false"))
        if option.switch and not is_explicit:
            values = ["false" if negated else "true", *values]
        elif negated:
            raise UsageError(f"{flag} takes no value")
        if not values:
            raise UsageError(f"{flag} needs a value")
        taken = len(values) if option.repeats and allows_lists and not has_equals else 1
        given.setdefault(option.key, []).extend(values[:taken])
        if taken > 1:
            last_list = given[option.key]
        if values[taken:] and not positionals:
            raise UsageError(f"{flag} takes {'no value' if option.switch else 'one value'}")
        bare += values[taken:]

    unfilled = [option for option in positionals if option.key not in given] or positionals
    while len(bare) < len(unfilled) and len(last_list) > 1:
        bare.insert(0, last_list.pop())
    for option in unfilled:
        taken = len(bare) if option.repeats else 1
        if bare:
            given[option.key], bare = bare[:taken], bare[taken:]
    if bare:
        raise UsageError(f"too many arguments; see tokenplane {command.name} --help")
    return {key: _value(command.options[key], values) for key, values in given.items()}


def _split_at_flags(words: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str], bool]]]:
    """Split the words into bare arguments and (flag, following words, whether `=` was used)."""
    bare: list[str] = []
    groups: list[tuple[str, list[str], bool]] = []
    for at, word in enumerate(words):
        if word == "--":
            return [*bare, *words[at + 1 :]], groups
        # Other words with one dash are values: a negative number, or a generated secret.
        if re.match(r"--|-[A-Za-z]$", word):
            flag, equals, value = word.partition("=")
            groups.append((flag, [value] if equals else [], bool(equals)))
        else:
            (groups[-1][1] if groups else bare).append(word)
    return bare, groups


def _find(command: Command, flag: str) -> tuple[Option, bool]:
    """Return the flag's option, and whether the flag is its --no- form."""
    flag = SHORT_FLAGS.get(flag, flag)
    key = flag.removeprefix("--").replace("-", "_")
    if key in command.options:
        return command.options[key], False
    option = command.options.get(key.removeprefix("no_"))
    if option and option.switch:
        return option, True
    others = [other.name for other in COMMANDS.values() if key in other.options]
    hint = f"; it belongs to: {', '.join(others)}" if others else ""
    hint = hint or suggestion(flag, (option.flag for option in command.options.values()))
    # A container's `args` may hold "--flag value" as one word. Never print the value.
    flag = flag.split()[0] + (" ..." if " " in flag else "")
    hint = hint or f"; see tokenplane {command.name} --help"
    raise UsageError(f"tokenplane {command.name} has no flag {flag}{hint}")


def _value(option: Option, values: list[str]) -> object:
    if not option.repeats:
        return option.convert(values[-1], option.flag)
    if not (option.secret or option.positional):
        values = [part for value in values for part in _split_list(option, value) if part]
    return option.convert(values, option.flag)


def _split_list(option: Option, value: str) -> list[str]:
    return [value] if option.table and "{" in value else value.split(",")
