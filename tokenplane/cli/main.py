"""The entry point: looks up the command, loads its settings and runs it."""

import importlib
import io
import os
import signal
import sys

# gRPC reads these when it is imported. Its own logging would bury our one-line errors, and fork
# support is not needed, because child processes are spawned.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

from data_plane.contract.failure import StartupError
from data_plane.runtime.options import UsageError, suggestion
from data_plane.runtime.terminal import printable
from tokenplane.app.parent_pipe import Parent
from tokenplane.cli import help as help_text
from tokenplane.config.commands import COMMANDS, FIRST_WORDS, Command
from tokenplane.config.configuration import Configuration


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For names the locale cannot encode.
    parent = Parent.inherit()
    try:
        _dispatch(sys.argv[1:], parent)
        sys.stdout.flush()
    except StartupError as problem:
        if parent:
            parent.report_failure(str(problem))
        else:
            print(f"tokenplane: {printable(str(problem))}", file=sys.stderr)
        sys.exit(2 if isinstance(problem, UsageError) else 1)
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:
        # For example `tokenplane top --json | head`. Redirect stdout, or the flush at exit fails.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _dispatch(words: list[str], parent: Parent | None) -> None:
    if words[:1] == ["help"]:
        words = [*words[1:], "--help"]
    if " ".join(words[:2]) in COMMANDS:
        words = [" ".join(words[:2]), *words[2:]]
    elif words[:1] and _subcommands(words[0]) and {"--help", "-h"} & set(words[1:2]):
        print("\n\n".join(map(help_text.command_help, _subcommands(words[0]))))
        return
    command = _find(words[0]) if words and not words[0].startswith("-") else None
    if not _print_info(command, words[: words.index("--")] if "--" in words else words):
        if command is None:
            raise UsageError(
                "the command must come first, as in `tokenplane up`; see tokenplane --help"
            )
        inherited = parent.settings if parent else None
        _run(Configuration.load(command, words[1:], os.environ, inherited), parent)


def _subcommands(word: str) -> list[Command]:
    """Return the two-word commands that start with `word`, such as `adapter load`."""
    return [command for name, command in COMMANDS.items() if name.startswith(f"{word} ")]


def _find(name: str) -> Command:
    if subcommands := _subcommands(name):
        raise UsageError(f"use {' or '.join(f'`tokenplane {each.name}`' for each in subcommands)}")
    if name not in COMMANDS:
        hint = suggestion(name, FIRST_WORDS) or "; see tokenplane --help"
        raise UsageError(f"there is no command {name!r}{hint}")
    return COMMANDS[name]


def _print_info(command: Command | None, words: list[str]) -> bool:
    """Print the help or the version if the words ask for it, and return whether they did."""
    for word in words or ["--help"]:
        flag, _, query = word.partition("=")
        if flag == "--version":
            from importlib.metadata import version

            print(f"tokenplane {version('tokenplane')}")
        elif flag == "--help" and query:
            print(help_text.search([command] if command else list(COMMANDS.values()), query))
        elif flag in ("--help", "-h"):
            print(help_text.command_help(command) if command else help_text.overview())
        else:
            continue
        return True
    return False


def _run(config: Configuration, parent: Parent | None) -> None:
    module, _, function = config.command.entry.partition(":")
    entry = getattr(importlib.import_module(f"tokenplane.{module}"), function)
    if config.command.kind == "service":
        from tokenplane.app.lifetime import Lifetime

        Lifetime(config, parent).run(entry)
    elif config.command.kind == "client":
        from tokenplane.cli.admin import run_client

        run_client(config, entry)
    else:
        entry(config)
