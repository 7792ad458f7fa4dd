"""Teams' limits and charges, under a virtual clock."""

from collections import Counter

import pytest

from data_plane.access.callers import read_keys
from data_plane.access.settings import AccessSettings, TeamSettings
from data_plane.contract.failure import StartupError
from data_plane.contract.limits import limit_headers
from tests.routing.rig import Rig, ask, caller, text
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST


def callers(*keys, **team):
    settings = AccessSettings(api_key=keys, team=(TeamSettings("t", **team),))
    return [key.caller for key in read_keys(settings)]


def used(rig):
    return dict(rig.plane.usage.since_start())


def test_the_keys_of_a_team_share_its_limits_and_keep_their_own():
    one, two = callers("key=1,team=t,max_concurrency=1", "key=2,team=t", max_concurrency=3)
    rig = Rig("a")
    first = rig.send(ask(), one)
    assert "the key 'key1' may have 1 at once" in rig.send(ask(), one).failure.message
    assert [rig.send(ask(), two).engine for _ in range(2)] == ["a", "a"]
    refusal = rig.send(ask(), two).failure.message
    assert "the team 't' may have 3 at once (max_concurrency)" in refusal
    first.finish()
    assert rig.send(ask(), two).engine


def test_a_debt_of_tokens_is_waited_out_and_the_refusal_says_for_how_long():
    rig, team = Rig("a"), caller("t", tokens_per_minute=600)
    rig.send(ask(), team).finish(prompt_tokens=500, completion_tokens=400)
    failure = rig.send(ask(), team).failure
    assert "600 tokens a minute (tokens_per_minute); try again in 31 s" in failure.message
    assert dict(limit_headers(failure.limits)) == {
        "x-ratelimit-limit-tokens": "600",
        "x-ratelimit-remaining-tokens": "0",
        "x-ratelimit-reset-tokens": "1m30s",
    }
    rig.clock.advance(failure.retry_after - 0.1)
    assert rig.send(ask(), team).failure
    rig.clock.advance(0.11)
    assert rig.send(ask(), team).engine


def test_requests_at_once_cannot_slip_past_a_limit_on_tokens():
    rig, team = Rig("a"), caller("t", tokens_per_minute=10_000)
    sent = [rig.send(ask(text(number, 4000)), team) for number in range(20)]
    assert sum(each.failure is None for each in sent) == 3


def test_the_days_limit_ends_at_midnight():
    rig, team, now = Rig("a"), caller("t", tokens_per_day=100), [100 * 86_400 - 3600]
    rig.plane.usage.__init__(lambda: now[0])
    rig.send(ask(), team).finish(prompt_tokens=60, completion_tokens=40)
    assert rig.send(ask(), team).failure.retry_after == 3600
    now[0] += 3600
    rig.send(ask(), team).finish(prompt_tokens=1, completion_tokens=1)
    rows = rig.plane.usage.rows(range(99, 101))
    assert [(x.day, x.prompt_tokens) for x in rows] == [("1970-04-10", 60), ("1970-04-11", 1)]


def test_a_changed_limit_keeps_what_was_taken():
    rig = Rig("a")
    for _ in range(2):
        rig.send(ask(), caller("t", requests_per_minute=2))
    raised = caller("t", requests_per_minute=3)
    assert [bool(rig.send(ask(), raised).failure) for _ in range(2)] == [False, True]


def test_a_client_that_leaves_pays_and_one_whose_request_fails_does_not():
    rig = Rig("a")
    left = rig.send(ask(text(0, 1000)), caller("left")).first_token().first_token()
    left.job.cancel()
    rig.send(ask(text(1, 1000)), caller("failed")).refuse(REASON_INVALID_REQUEST)
    assert used(rig) == {("left", "m"): [1, pytest.approx(1000, rel=0.02), 0, 2]}


def test_waiting_teams_are_served_by_their_weights():
    rig = Rig()
    rig.add("a", capacity=1)
    sent = [rig.send()]
    teams = caller("big", weight=3), caller("small")
    sent += [rig.send(ask(text(f"{x.name}{n}", 10)), x) for x in teams for n in range(40)]
    served = Counter()
    for _ in range(41):
        (running,) = [each for each in sent if each.job.running]
        served[running.job.caller.team] += 1
        running.finish()
    assert served["big"] == pytest.approx(30, abs=1)


@pytest.mark.parametrize(
    ("key", "complaint"),
    [
        ("key=hunter2,team=u", "its team does not exist"),
        ("key=hunter2,name=t", "it has a team's name but is in no team"),
        ("key=hunter2,team=t,tokens_per_month=-1", "must be whole numbers"),
        ("key_sha256=hunter2", "64 hexadecimal digits"),
        (f"key=hunter2,key_sha256={'0' * 64}", "either key or key_sha256"),
    ],
)
def test_a_bad_key_is_explained_and_not_quoted(key, complaint):
    with pytest.raises(StartupError, match=complaint) as refused:
        callers(key)
    assert "hunter2" not in str(refused.value)
