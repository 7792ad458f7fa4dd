"""Settings from the command line.

argparse does not fit: its errors quote whatever follows a misspelt flag, which may be a secret, and
a flag that takes several values would swallow the URL in `attach --control-plane A B URL`.
"""

import re
from collections.abc import Sequence

from data_plane.runtime.options import Option, UsageError, suggestion
from tokenplane.config.commands import COMMANDS, Command


def read_flags(command: Command, words: Sequence[str]) -> dict[str, object]:
    loose, runs = _runs(words)
    given: dict[str, list[str]] = {}
    positionals = command.positionals
    # In `drain --control-plane A B C`, nothing would tell where the engines' names begin.
    lists_run_on = not any(option.repeats for option in positionals)
    last_list: list[str] = []
    for flag, values, joined in runs:
        option, negated = _find(command, flag)
        spelt_out = joined or (values and values[0].lower() in ("true", "false"))
        if option.switch and not spelt_out:
            values = ["false" if negated else "true", *values]
        elif negated:
            raise UsageError(f"{flag} takes no value")
        if not values:
            raise UsageError(f"{flag} needs a value")
        taken = len(values) if option.repeats and lists_run_on and not joined else 1
        given.setdefault(option.key, []).extend(values[:taken])
        if taken > 1:
            last_list = given[option.key]
        if values[taken:] and not positionals:
            raise UsageError(f"{flag} takes {'no value' if option.switch else 'one value'}")
        loose += values[taken:]

    unnamed = [option for option in positionals if option.key not in given] or positionals
    while len(loose) < len(unnamed) and len(last_list) > 1:
        loose.insert(0, last_list.pop())
    for option in unnamed:
        taken = len(loose) if option.repeats else 1
        if loose:
            given[option.key], loose = loose[:taken], loose[taken:]
    if loose:
        raise UsageError(f"too many arguments; see tokenplane {command.name} --help")
    return {key: _value(command.options[key], values) for key, values in given.items()}


def _runs(words: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str], bool]]]:
    """The loose words, and each flag with the words after it and whether `=` joined the first."""
    loose: list[str] = []
    runs: list[tuple[str, list[str], bool]] = []
    for at, word in enumerate(words):
        if word == "--":
            return [*loose, *words[at + 1 :]], runs
        # Other words with one dash are values: a negative number, or a generated secret.
        if re.match(r"--|-[A-Za-z]$", word):
            flag, equals, value = word.partition("=")
            runs.append((flag, [value] if equals else [], bool(equals)))
        else:
            (runs[-1][1] if runs else loose).append(word)
    return loose, runs


def _find(command: Command, flag: str) -> tuple[Option, bool]:
    """The flag's option, and whether it is the --no- form."""
    key = flag.removeprefix("--").replace("-", "_")
    if key in command.options:
        return command.options[key], False
    option = command.options.get(key.removeprefix("no_"))
    if option and option.switch:
        return option, True
    others = [other.name for other in COMMANDS.values() if key in other.options]
    hint = f"; it belongs to: {', '.join(others)}" if others else ""
    hint = hint or suggestion(flag, (option.flag for option in command.options.values()))
    # A list of arguments may hold "--flag value" as one word.
    flag = flag.split()[0] + (" ..." if " " in flag else "")
    hint = hint or f"; see tokenplane {command.name} --help"
    raise UsageError(f"tokenplane {command.name} has no flag {flag}{hint}")


def _value(option: Option, values: list[str]) -> object:
    if not option.repeats:
        return option.convert(values[-1], option.flag)
    if not (option.secret or option.positional):
        values = [part for value in values for part in _parts(option, value) if part]
    return option.convert(values, option.flag)


def _parts(option: Option, value: str) -> list[str]:
    return [value] if option.table and "{" in value else value.split(",")
