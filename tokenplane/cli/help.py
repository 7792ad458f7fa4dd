"""Renders --help, and its searches: --help=WORD, --help=GROUP, --help=listgroup and --help=all."""

import shutil
import textwrap

from data_plane.runtime.options import Group, Option, UsageError, suggestion
from tokenplane.config.commands import COMMANDS, Command

_FLAG_COLUMN = 32
#: The flags that most people need, for the commands that have too many to show at once.
COMMON_FLAGS = {
    "serve": "upstream upstream_api_key served_model_name config host port grpc_port api_key "
    "admin_secret engine_secret store log_level",
    "up": "model engines prefill decode simulated config host port grpc_port api_key log_level",
    "facade": "control_plane config host port api_key admin_secret allow_origin log_level",
    "engine": "control_plane model name role simulated engine_secret config log_level",
    "attach": "url control_plane engine_secret name served_model_name upstream_api_key capacity "
    "role weights_version config log_level",
}


def overview() -> str:
    commands = [f"  {command.name:<16}{command.summary}" for command in COMMANDS.values()]
    return "\n".join(
        [
            "usage: tokenplane COMMAND [FLAGS]\n",
            "A fleet of LLM engines behind one OpenAI-compatible address.\n",
            *commands,
            "\ntokenplane COMMAND --help shows a command's flags, and --help=WORD searches them.",
            "tokenplane --version prints the version.",
        ]
    )


def command_help(command: Command) -> str:
    usage = " ".join([f"usage: tokenplane {command.name}", *map(synopsis, command.positionals)])
    sections = [_section(group, group.options) for group in command.groups]
    if common := COMMON_FLAGS.get(command.name):
        entries = (_entry(command.options[key]) for key in common.split())
        groups = textwrap.indent(search([command], "listgroup"), "  ")
        sections = [
            "\n".join(["Common flags:", *entries]),
            f"More flags, by group (--help=GROUP shows one, and --help=all shows all):\n{groups}",
        ]
    return "\n\n".join(
        [
            f"{usage} [FLAGS]",
            command.summary,
            *sections,
            "Each flag is also a variable (--log-level is TOKENPLANE_LOG_LEVEL) and a key of\n"
            "the --config file (log_level). --help=WORD searches the flags.",
        ]
    )


def search(commands: list[Command], query: str) -> str:
    groups = merged_groups(commands)
    word = _normalized(query)
    if word == "listgroup":
        return "\n".join(f"{group.name:<14}{group.summary}" for group in groups)
    found = {
        group: options
        for group, options in groups.items()
        if word in ("all", _normalized(group.name))
    }
    found = found or {
        group: [o for o in options if word in _normalized(f"{synopsis(o)} {o.description}")]
        for group, options in groups.items()
    }
    sections = [_section(group, options) for group, options in found.items() if options]
    if not sections:
        flags = [option.flag[2:] for options in groups.values() for option in options]
        hint = suggestion(word, [*flags, *(group.name for group in groups)])
        raise UsageError(f"no flag or group matches {query!r}{hint or '; try --help=listgroup'}")
    return "\n\n".join(sections)


def default_text(option: Option) -> str:
    """Return the default as a user would type it, or "" if the description covers it."""
    if option.switch:
        return "on" if option.default else ""
    if "default:" in option.description or option.default in (None, "", ()):
        return ""
    values = option.default if option.repeats else [option.default]
    return " ".join(
        str(value).removesuffix(".0") if type(value) is float else str(value) for value in values
    )


def merged_groups(commands: list[Command]) -> dict[Group, list[Option]]:
    """Return one group per settings struct, with every option that any of the commands accepts."""
    first: dict[type, Group] = {}
    options: dict[Group, dict[str, Option]] = {}
    for command in commands:
        for group in command.groups:
            kept = options.setdefault(first.setdefault(group.struct, group), {})
            kept.update((option.key, option) for option in group.options)
    return {group: list(by_key.values()) for group, by_key in options.items()}


def _normalized(text: str) -> str:
    return text.lower().replace("_", "-").lstrip("-")


def _section(group: Group, options: list[Option]) -> str:
    return "\n".join([f"{group.name}: {group.summary}", *map(_entry, options)])


def _entry(option: Option) -> str:
    default = default_text(option)
    lines = textwrap.wrap(
        option.description + (f" (default: {default})" if default else ""),
        width=max(40, min(shutil.get_terminal_size().columns, 120) - _FLAG_COLUMN),
        break_on_hyphens=False,
    )
    head, indent = f"  {synopsis(option)}", "\n" + " " * _FLAG_COLUMN
    head = head.ljust(_FLAG_COLUMN) if len(head) < _FLAG_COLUMN - 1 else head + indent
    return head + indent.join(lines)


def synopsis(option: Option) -> str:
    more = " ..." if option.repeats else ""
    if option.positional:
        return option.key.upper() + more if option.required else f"[{option.key.upper()}{more}]"
    if option.switch:
        return f"{option.flag}, --no-{option.flag[2:]}" if option.default else option.flag
    return f"{option.flag} {option.placeholder}{more}"
