"""Regenerates the tables in docs/reference/configuration.md from the settings structs."""

from pathlib import Path

from data_plane.runtime.options import Group, Option
from tokenplane.cli.help import default_text, merged_groups, synopsis
from tokenplane.config.commands import COMMANDS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/configuration.md"
MARKER = "<!-- scripts/settings_page.py writes the rest of this page. -->\n"


def rewritten(page: str) -> str:
    groups = merged_groups(list(COMMANDS.values()))
    return page.partition(MARKER)[0] + MARKER + "".join(map(_section, groups, groups.values()))


def _section(group: Group, options: list[Option]) -> str:
    commands = _commands_with(group, "")
    rows = "".join(_row(group, option, commands) for option in options)
    return (
        f"\n### {group.name}\n\n{group.summary} For {_listed(commands)}.\n\n"
        f"| Flag | Default | Reloads | Meaning |\n|---|---|---|---|\n{rows}"
    )


def _row(group: Group, option: Option, commands: list[str]) -> str:
    accepting, default = _commands_with(group, option.key), default_text(option)
    only = f" (only {_listed(accepting)})" if accepting != commands else ""
    flag, reloads = f"`{synopsis(option)}`", "yes" if option.reloadable else ""
    cells = (flag, default and f"`{default}`", reloads, option.description + only)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |\n"


def _commands_with(group: Group, key: str) -> list[str]:
    """Return the commands that accept the setting `key` of this group."""
    return [
        command.name
        for command in COMMANDS.values()
        if any(own.struct is group.struct and key not in own.without for own in command.groups)
    ]


def _listed(commands: list[str]) -> str:
    return ", ".join(f"`{name}`" for name in commands)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
