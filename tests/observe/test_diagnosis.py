"""The problems that `status`, `top` and the dashboard display."""

import pytest
from google.protobuf.json_format import ParseDict

from control_plane.observe.diagnosis import diagnose
from tokenplane.cli.status import problem_lines
from tokenplane.v1.admin_pb2 import GetFleetResponse


def engine(state="ready", **condition):
    return {"profile": {"name": "e"}, "state": state, "condition": condition}


def model(**fields):
    return {"name": "m", "engines": 1, "readyEngines": 1} | fields


def shown(**fields):
    fleet = ParseDict(fields, GetFleetResponse())
    diagnose(fleet)
    return [(line.style, line.plain) for line in problem_lines(fleet)]


DOWN = {"url": "u", "engine": "e", "state": "down", "reason": "refused"}


@pytest.mark.parametrize(
    ("fleet", "line"),
    [
        ({"missed": [{"replica": "r", "error": "timeout"}]}, "Replica r did not answer: timeout"),
        ({"replicas": [{"name": "r", "storeError": "down"}]}, "r cannot use the store: down"),
        (
            {"configProblems": [{"process": "p", "state": {"error": "bad"}}]},
            "p keeps its earlier settings: bad",
        ),
        ({"models": [model(readyEngines=0)]}, "m has no ready engine"),
        ({"models": [{"name": "m", "demandEngines": 1}]}, "m has no ready engine"),
        ({"engines": [engine("stalled")]}, "e is stalled"),
        ({"engines": [engine("tripped")]}, "e is tripped"),
        ({"engines": [engine("unhealthy", trouble="OOM")]}, "e is unhealthy: OOM"),
        ({"engines": [engine("drained", drained=True, trouble="OOM")]}, "e is unhealthy: OOM"),
        (
            {"upstreams": [DOWN, DOWN], "engines": [engine("unhealthy", trouble="refused")]},
            "Upstream u is down: refused",
        ),
    ],
)
def test_each_error_is_reported_once(fleet, line):
    assert shown(**fleet) == [("red", line)]


@pytest.mark.parametrize(
    ("fleet", "line"),
    [
        (
            {"configProblems": [{"process": "p", "state": {"needsRestart": ["host", "port"]}}]},
            "p needs a restart for host, port",
        ),
        (
            {"models": [model(waits=[{"reason": "WAIT_REASON_KV_MEMORY", "requests": 1}])]},
            "m has 1 request waiting for KV memory",
        ),
        (
            {"models": [model(recent={"failures": 2})]},
            "2 requests to m failed in the last 5 minutes",
        ),
        (
            {"recent": {"unknownModels": {"gone": 3}}},
            "3 requests for gone got 404 in the last 5 minutes: no engine serves that model",
        ),
        (
            {"recent": {"refusals": {"over_limit": 1}}},
            "1 request was refused by a rate limit or quota in the last 5 minutes",
        ),
        (
            {"engines": [engine("drained", drained=True, drainReason="new driver")]},
            "e is drained: new driver",
        ),
    ],
)
def test_each_warning_is_reported_once(fleet, line):
    assert shown(**fleet) == [("yellow", line)]


def test_a_healthy_fleet_an_idle_expected_model_and_a_plain_drain_are_no_problems():
    engines = [engine(), engine("drained", drained=True), engine("paused", paused=True)]
    assert shown(models=[model(), {"name": "expected"}], engines=engines) == []


def test_errors_come_before_warnings_and_a_loss_has_its_time():
    lost = {"name": "e", "time": "2026-06-15T12:00:00Z", "cause": "its link ended"}
    (_, first), (style, _) = shown(models=[model(recent={"failures": 1})], lost=[lost])
    assert first.startswith("e was lost at 2026-06-1") and first.endswith(":00: its link ended")
    assert style == "yellow"


def test_a_shortage_comes_before_the_losses_that_caused_it():
    lost = [{"name": f"e{n}", "models": ["m"], "time": "2026-06-15T12:00:00Z"} for n in range(6)]
    waits = [{"reason": "WAIT_REASON_BUSY", "requests": 9}]
    (_, first), (_, second) = shown(models=[model(waits=waits)], lost=lost)
    assert first == "m has 9 requests waiting for a free engine: it has lost 6 engines"
    assert second.startswith("6 engines were lost") and second.endswith("e5, e4, e3 and 3 more")


OLD, NEW = "2026-06-15T10:00:00Z", "2026-06-15T11:30:00Z"
STOP = {"kind": "EVENT_KIND_REPLICA_STOPPED", "replica": "b"}


@pytest.mark.parametrize(
    ("replicas", "cause"),
    [
        ([{"startTime": OLD}], ""),
        ([{"startTime": NEW, "name": "a"}], "replica a started"),
        ([{"startTime": OLD}, {"startTime": NEW}], ""),
        ([{"startTime": OLD, "lastDeparture": STOP | {"time": NEW}}], "replica b shut down"),
        ([{"startTime": OLD, "lastDeparture": STOP | {"time": OLD}}], ""),
    ],
)
def test_figures_are_partial_for_an_hour_after_a_replicas_records_are_gone(replicas, cause):
    fleet = ParseDict({"time": "2026-06-15T12:00:00Z", "replicas": replicas}, GetFleetResponse())
    diagnose(fleet)
    assert fleet.partial.summary.removeprefix("Figures are partial, because ") == cause
