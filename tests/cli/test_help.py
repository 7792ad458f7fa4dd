"""The help and its search, and the pages that list the flags."""

import re
import sys

import pytest

from data_plane.runtime.options import flag_of
from scripts.settings_page import PAGE, rewritten
from tests.harness.processes import ROOT
from tokenplane.cli.help import COMMON_FLAGS
from tokenplane.cli.main import main
from tokenplane.config.commands import COMMANDS, known_keys
from tokenplane.config.configuration import Configuration


@pytest.fixture
def run(monkeypatch, capsys):
    def output(line):
        monkeypatch.setattr(sys, "argv", ["tokenplane", *line.split()])
        try:
            main()
        except SystemExit as ended:
            return f"{ended.code} {capsys.readouterr().err}"
        return capsys.readouterr().out

    return output


def flags_in(text):
    return set(re.findall(r"^  (--[\w-]+)", text, re.MULTILINE))


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_commands_help_describes_all_its_flags(command, run):
    options = command.options.values()
    flags = {option.flag for option in options if not option.positional}
    assert flags_in(run(f"{command.name} --help=all")) == flags
    assert command.name in COMMON_FLAGS or flags_in(run(f"{command.name} --help")) == flags
    assert all(option.description for option in options)
    assert f"  {command.name} " in run("")


@pytest.mark.parametrize("name", COMMON_FLAGS)
def test_help_shows_the_common_flags_and_names_the_groups_of_the_others(name, run):
    shown = run(f"{name} --help")
    assert 5 < len(flags_in(shown)) <= 12
    assert all(f"\n  {group.name} " in shown for group in COMMANDS[name].groups)


def test_help_with_a_word_finds_flags_by_name_and_by_description(run):
    assert flags_in(run("serve --help=max_retries")) == {"--max-retries"}
    assert "--retry-delay" in flags_in(run("serve --help=Jitter"))
    assert {"--kv-address", "--kv-transfer"} <= flags_in(run("--help=kv"))


def test_help_lists_the_groups_and_shows_one(run):
    groups = [line.split()[0] for line in run("serve --help=listgroup").splitlines()]
    assert groups == [group.name for group in COMMANDS["serve"].groups]
    assert flags_in(run("serve --help=log")) == {"--log-level", "--log-format"}


def test_a_misspelt_command_or_search_gets_a_suggestion(run):
    assert run("serve --help=routng").endswith("did you mean routing?\n")
    assert run("srve") == "2 tokenplane: there is no command 'srve'; did you mean serve?\n"


def test_version(run):
    assert re.fullmatch(r"tokenplane \d+\.\d+\S*\n", run("--version"))


def test_the_configuration_page_lists_every_setting():
    page = PAGE.read_text()
    assert page == rewritten(page), "run: python scripts/settings_page.py"


def test_the_sample_file_of_the_configuration_page_is_read(tmp_path):
    path = tmp_path / "sample.toml"
    path.write_text(re.search(r"```toml\n(.*?)```", PAGE.read_text(), re.DOTALL)[1])
    config = Configuration.load(COMMANDS["serve"], ["--config", str(path)], {})
    assert config.given["max_waiting_time"] == 10


def test_the_migration_page_maps_to_flags_that_exist():
    rows = re.findall(
        r"^\|.*\|(.*)\|$", (ROOT / "docs/guides/migration.md").read_text(), re.MULTILINE
    )
    ours = set(re.findall(r"--(?!no-)[a-z-]+", " ".join(row for row in rows if "`" in row)))
    assert len(ours) > 30
    assert ours <= {"--help", *map(flag_of, known_keys())}
