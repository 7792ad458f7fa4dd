"""No config file ends a running process, and a partly written one does not widen access."""

import asyncio
import contextlib
import os
import sys

import pytest

from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.wire.presence import Presence
from tests.harness.waiting import until
from tokenplane.app import reloading
from tokenplane.app.reloading import Reloader
from tokenplane.config.commands import COMMANDS
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import LogSettings

TEAM = '[[team]]\nname = "t"\nmodels = ["small"]\ntokens_per_day = 100\n'
KEY = '[[api_key]]\nname = "k"\nkey = "secret"\nteam = "t"\nmax_concurrency = 2\n'
OTHER_KEY = '[[api_key]]\nname = "other"\nkey = "second"\nteam = "t"\n'


class Watched(Presence):
    def __init__(self, path):
        super().__init__("test")
        self.path, self.errors = path, []

    def start(self, text):
        self.path.write_text(text)
        words = ["--config", str(self.path), "--state-dir", str(self.path.parent)]
        self.reloader = Reloader(Configuration.load(COMMANDS["serve"], words, {}), self, None)
        self.task = asyncio.create_task(self.reloader.watch())

    def set_config(self, state):
        self.errors.append(state.error)

    async def change(self, text):
        """Replace the file, and return the error of its reload."""
        count, new = len(self.errors), self.path.with_suffix(".new")
        new.write_text(text) if isinstance(text, str) else text(new)
        new.replace(self.path)
        await until(lambda: len(self.errors) > count or self.task.done())
        assert not self.task.done()
        return self.errors[-1]

    def caller(self, secret="secret"):
        with contextlib.suppress(Failure):
            return self.reloader.access.client(secret)


@pytest.fixture
async def watched(tmp_path, monkeypatch):
    monkeypatch.setattr(reloading, "_POLL_SECONDS", 0.005)
    watched = Watched(tmp_path / "tokenplane.toml")
    yield watched
    watched.task.cancel()
    await asyncio.wait([watched.task])


def huge(path):
    path.touch()
    os.truncate(path, 1 << 30)


BAD_FILES = [
    ("max_retries = " + "9" * 5000, "a number that is too large"),
    ("default_model = 0x" + "f" * 5000, "a number that is too large"),
    ("max_queue = " + "9" * 400, "a number that is too large"),
    (f'version = "{"9" * 5000}"', "a number that is too large"),
    ("route = " + "[" * 600 + "]" * 600, "nested too deeply"),
    ("route = " + "{a=" * 600 + "1" + "}" * 600, "nested too deeply"),
    ("a" + ".a" * 50_000 + " = 1", "dotted parts"),
    ("[a" + " . 'a'" * 50_000 + "]", "dotted parts"),
    ("".join(f"[t{n}.a.b.c]\n" for n in range(60_000)), "brackets and dots"),
    ("k" * 100_000 + " = 1", "unknown setting"),
    ('tls_ca = "a\\u0000b"', "a value caused ValueError"),
    ('upstream_tls_ca = "/dev/zero"', "must be a regular file"),
    (huge, "at most 8 MiB"),
    (os.mkfifo, "must be a regular file"),
    (lambda path: path.symlink_to("/dev/zero"), "must be a regular file"),
    (lambda path: path.symlink_to("missing"), "No such file"),
]


async def test_a_bad_file_is_rejected_and_the_next_one_is_applied(watched):
    watched.start("max_retries = 4")
    for content, message in BAD_FILES:
        error = await watched.change(content)
        assert message in error and len(error) <= 2000
        assert watched.reloader.config.value("max_retries") == 4
    assert await watched.change("max_retries = 5") == ""
    assert watched.reloader.config.value("max_retries") == 5


async def test_a_file_with_ten_thousand_keys_and_long_host_names_is_applied(watched):
    watched.start(TEAM + KEY)
    keys = (f'[[api_key]]\nname = "a.b{n}@c.test"\nkey = "{n}"\nteam = "t"\n' for n in range(10**4))
    host = "a." * 20 + "test"
    assert await watched.change(f'upstream = ["http://{host}"]\n{TEAM}{"".join(keys)}') == ""
    assert watched.caller("9999").team == "t"


async def test_a_value_that_fails_in_its_commit_is_rolled_back_everywhere(watched):
    applied = {}

    def subscribe(struct, key):
        def commit(value):
            applied[key] = value
            if value == 13:
                raise OverflowError

        watched.reloader.subscribe([struct], lambda new, _: lambda: commit(new.value(key)))

    watched.start('api_key = "secret"\nmax_retries = 4')
    subscribe(LogSettings, "log_level")
    subscribe(ControlSettings, "max_retries")
    error = await watched.change('api_key = "new"\nmax_retries = 13\nlog_level = "debug"')
    assert error == "a value caused OverflowError"
    assert applied == {"log_level": "info", "max_retries": 4}
    assert watched.caller() and not watched.caller("new")
    watched.reloader.on_change.append(lambda _: 1 / 0)
    assert await watched.change('api_key = "new"\nmax_retries = 5') == ""
    assert watched.caller("new") and applied["max_retries"] == 5


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (TEAM + KEY, TEAM + KEY),
        (KEY + TEAM, KEY + TEAM),
        (TEAM + KEY, TEAM + KEY + OTHER_KEY),
        (KEY + TEAM, OTHER_KEY + KEY + TEAM),
    ],
    ids=["key last", "team last", "new key last", "new key first"],
)
async def test_no_cut_widens_access(watched, old, new, newline):
    watched.start(old)
    before = watched.caller()
    lines = new.replace("\n", newline).splitlines(keepends=True)
    for count in range(len(lines) + 1):
        error = await watched.change("".join(lines[:count]))
        assert watched.caller() == before
        assert watched.caller("second") is None or watched.caller("second").models == {"small"}
    assert error == ""


async def test_a_restriction_can_be_removed_on_purpose(watched):
    without_team = KEY.replace('team = "t"\n', "")
    watched.start(TEAM + KEY + OTHER_KEY)
    assert await watched.change(TEAM + KEY) == "" and not watched.caller("second")
    assert await watched.change(TEAM + KEY.replace("= 2", "= 0")) == ""
    assert (
        'has no team, which would widen access; if the file is complete, add the line "# end"'
        in (await watched.change(TEAM + without_team))
    )
    assert await watched.change(TEAM + without_team + "# end\n") == ""
    assert watched.caller().models is None
    assert await watched.change(TEAM + without_team.replace("secret", "rotated")) == ""
    assert await watched.change(TEAM + KEY) == ""
    assert await watched.change(without_team + TEAM) == ""


@pytest.mark.skipif(sys.platform != "linux", reason="writers are found through /proc")
async def test_a_file_is_not_applied_until_its_writer_has_closed_it(watched, monkeypatch):
    looks, look = [], reloading.is_being_written
    monkeypatch.setattr(reloading, "is_being_written", lambda x: looks.append(x) or look(x))
    watched.start(TEAM + KEY + OTHER_KEY)
    with watched.path.open(), watched.path.open("w") as file:
        print(TEAM + KEY, file=file, flush=True)
        await until(lambda: len(looks) > 2)
        assert watched.caller("second") and not watched.errors
        file.write(OTHER_KEY.replace("second", "third"))
        file.close()
        await until(lambda: watched.caller("third"))
    with watched.path.open("w") as file:
        print(TEAM + KEY, file=file, flush=True)
        monkeypatch.setattr(reloading, "_WRITER_SECONDS", 0)
        await until(lambda: not watched.caller("third"))
