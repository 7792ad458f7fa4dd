"""Regenerates the tables in docs/reference/configuration.md from the settings structs."""

from pathlib import Path

from data_plane.runtime.options import Group, Option, options_of
from tokenplane.cli.help import default_text, merged_groups, synopsis
from tokenplane.config.commands import COMMANDS

PAGE = Path(__file__).resolve().parents[1] / "docs/reference/configuration.md"
MARKER = "<!-- scripts/settings_page.py writes the rest of this page. -->\n"


def rewritten(page: str) -> str:
    groups = merged_groups(list(COMMANDS.values()))
    tables = [option for options in groups.values() for option in options if option.table]
    return "".join(
        [
            page.partition(MARKER)[0] + MARKER,
            *map(_section, groups, groups.values()),
            "\n## Tables in the config file\n",
            *map(_table, tables),
        ]
    )


def _table(setting: Option) -> str:
    assert setting.table is not None
    rows = "".join(
        _cells(
            f"`{field.key}`", "required" if field.required else _default(field), field.description
        )
        for field in options_of(setting.table)
    )
    return f"\n### `[[{setting.key}]]`\n\n| Field | Default | Meaning |\n|---|---|---|\n{rows}"


def _section(group: Group, options: list[Option]) -> str:
    commands = _commands_with(group, "")
    rows = "".join(_row(group, option, commands) for option in options)
    return (
        f"\n### {group.name}\n\n{group.summary} For {_listed(commands)}.\n\n"
        f"| Flag | Default | Reloads | Meaning |\n|---|---|---|---|\n{rows}"
    )


def _row(group: Group, option: Option, commands: list[str]) -> str:
    accepting = _commands_with(group, option.key)
    only = f" (only {_listed(accepting)})" if accepting != commands else ""
    flag, reloads = f"`{synopsis(option)}`", "yes" if option.reloadable else ""
    return _cells(flag, _default(option), reloads, option.description + only)


def _default(option: Option) -> str:
    return f"`{text}`" if (text := default_text(option)) else ""


def _cells(*cells: str) -> str:
    # In a code span, an escaped bar would show its backslash on the site.
    texts = (cell.replace("|", "`, `" if cell.startswith("`") else r"\|") for cell in cells)
    return "| " + " | ".join(texts) + " |\n"


def _commands_with(group: Group, key: str) -> list[str]:
    """Return the commands that accept the setting `key` of this group."""
    return [
        command.name
        for command in COMMANDS.values()
        if any(own.struct is group.struct and key not in own.without for own in command.groups)
    ]


def _listed(commands: list[str]) -> str:
    """List commands by name, but those that only call the admin API as one entry."""
    clients = [name for name, command in COMMANDS.items() if command.kind == "client"]
    if set(clients) <= set(commands):
        others = [f"`{name}`" for name in commands if name not in clients]
        return ", ".join([*others, "the admin commands"])
    return ", ".join(f"`{name}`" for name in commands)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text()))
