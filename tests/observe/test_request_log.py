import contextlib
import io
import json
import logging
import shlex
from random import Random

import pytest

from control_plane.observe.request_log import RequestLog
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from tests.harness.fleet import Fleet
from tests.harness.waiting import until
from tests.ops.scripted import Scripted, ask
from tests.ops.served import CLIENT_KEY, SECRETS, Served, chat
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE
from tokenplane.v1.request_pb2 import Request


@pytest.fixture(autouse=True)
def at_info(caplog):
    caplog.set_level(logging.INFO, "tokenplane")


@contextlib.asynccontextmanager
async def logging_fleet(as_json):
    async with Fleet() as fleet:
        fleet.log = io.StringIO()
        fleet.plane.observers.append(RequestLog(fleet.plane, fleet.log, as_json=as_json))
        await fleet.add(Scripted(), name="one")
        yield fleet


async def lines(fleet, count):
    await until(lambda: len(fleet.log.getvalue().splitlines()) >= count)
    return fleet.log.getvalue().splitlines()


def fields_of(line):
    if line.startswith("{"):
        return json.loads(line)
    pairs = [word.split("=", 1) for word in shlex.split(line)[3:]]
    assert len(dict(pairs)) == len(pairs)
    return {
        key: None if text == "-" else int(text) if text.isdecimal() else text for key, text in pairs
    }


@pytest.mark.parametrize("as_json", [False, True])
async def test_each_request_leaves_one_line(as_json):
    async with logging_fleet(as_json) as fleet:
        await ask(fleet, metadata=[("x-request-id", 'r1 outcome="forged"')])
        fleet.plane.refused(REASON_TOO_LARGE)
        answered, refused = map(fields_of, await lines(fleet, 2))
    expected = {"id": 'r1 outcome="forged"', "model": "m", "engine": "one", "outcome": "ok"}
    expected |= {"prompt_tokens": 10, "cached_tokens": 4, "output_tokens": 3, "error": None}
    assert expected.items() <= answered.items()
    assert 0 <= answered["queue_ms"] <= answered["first_token_ms"] <= answered["total_ms"]
    assert (refused["outcome"], refused["model"]) == ("too_large", None)


@pytest.mark.parametrize("as_json", [False, True])
async def test_a_clients_text_is_short_and_escaped(as_json):
    async with logging_fleet(as_json) as fleet:
        hostile = "a\nb\x1b[31m\x9b\x7f\u2028%s" + "x" * 10_000
        fleet.plane.start(Request(request_id=hostile, chat=chat()), Ignoring())
        (line,) = await lines(fleet, 1)
    assert line.isascii() and line.isprintable() and len(line) < 1000
    assert fields_of(line)["outcome"] == "invalid_request"


async def test_an_error_that_may_quote_the_prompt_shows_only_at_debug(caplog):
    async with logging_fleet(as_json=True) as fleet:
        for level in (logging.INFO, logging.DEBUG):
            caplog.set_level(level, "tokenplane")
            await ask(fleet, "refuse my private words")
        assert ["private" in line for line in await lines(fleet, 2)] == [False, True]


def test_the_load_is_reported_only_while_there_is_work(caplog):
    caplog.set_level(logging.INFO, "tokenplane.requests")
    clock = VirtualClock()
    plane = ControlPlane(ControlSettings(), RoutingSettings(), clock, Random(0))
    RequestLog(plane, io.StringIO(), as_json=False)
    clock.call_later(25, lambda: plane.start(Request(chat=chat()), Ignoring()))
    clock.advance(120)
    waiting = {"running": 0, "waiting": 1, "ended": 0}
    given_up = {"running": 0, "waiting": 0, "ended": 1}
    assert [record.fields for record in caplog.records] == [waiting] * 3 + [given_up]


async def test_a_real_process_logs_json_without_prompts_or_secrets_up_to_its_exit(processes):
    served = Served(processes, "--log-format", "json")
    served.simulated("one")
    await served.has("one")
    body = chat("my private words", max_tokens=1)
    await served.text("/v1/chat/completions", body, secret=CLIENT_KEY)
    served.process.terminate()
    assert await served.process.exited() == 0
    output = served.process.output
    entries = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    (request,) = [entry for entry in entries if entry["message"] == "request"]
    assert (request["caller"], request["engine"]) == ("key1", "one")
    assert entries[0].keys() < request.keys()
    assert not any(text in output for text in ("private", *SECRETS.values()))


class Ignoring:
    def queued(self, is_queued):
        pass

    def end(self, end):
        pass
