"""Teams' limits and charges, under a virtual clock."""

from collections import Counter

import pytest

from data_plane.access.callers import read_keys, subject_caller
from data_plane.access.settings import AccessSettings, SubjectSettings, TeamSettings
from data_plane.contract.failure import StartupError
from data_plane.contract.limits import limit_headers
from data_plane.contract.wording import duration_text
from tests.routing.rig import Rig, ask, caller, text
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND


def callers(*keys, **team):
    settings = AccessSettings(api_key=keys, team=(TeamSettings("t", **team),))
    return [key.caller for key in read_keys(settings)]


def used(rig):
    return rig.plane.usage.since_start()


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
    assert {day: row.prompt for day, (row,) in rig.plane.usage.by_day.items()} == {99: 60, 100: 1}
    assert used(rig) == {("t", "m"): [2, 61, 0, 41]}


def test_the_months_limit_spans_its_days_and_ends_with_it():
    rig, team, now = Rig("a"), caller("t", tokens_per_month=100), [31 * 86_400]  # February 1.
    rig.plane.usage.__init__(lambda: now[0])
    for _ in range(2):
        rig.send(ask(), team).finish(prompt_tokens=40, completion_tokens=10)
        now[0] += 86_400 + 1800
    failure = rig.send(ask(), team).failure
    assert "100 tokens a month (tokens_per_month); try again in 25 days 23 h" in failure.message
    now[0] += failure.retry_after
    assert rig.send(ask(), team).engine


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (0, "1 s"),
        (30.1, "31 s"),
        (121, "3 min"),
        (3599, "1 h"),
        (74_951, "20 h 50 min"),
        (86_400, "1 day"),
    ],
)
def test_a_duration_is_readable_and_never_too_short(seconds, expected):
    assert duration_text(seconds) == expected


def is_refused(rig, who, tokens=100):
    """Send a request, and let it use `tokens` if it is admitted."""
    sent = rig.send(ask(), who)
    return bool(sent.failure or sent.finish(prompt_tokens=tokens).failure)


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day", "tokens_per_month"])
def test_a_keys_token_limit_applies_within_its_teams(limit):
    keys = "key=1,team=t", f"key=2,team=t,{limit}=0", "key=3,team=t"
    default, unlimited, last = callers(*keys, **{limit: 400, f"per_key_{limit}": 100})
    rig = Rig("a")
    assert [is_refused(rig, default) for _ in range(2)] == [False, True]
    assert [is_refused(rig, unlimited) for _ in range(4)] == [False, False, False, True]
    assert "the team 't'" in rig.send(ask(), last).failure.message


def test_a_subject_has_its_own_limits_and_shares_nothing_with_a_key_of_its_name():
    team, rig = TeamSettings("t", per_key_tokens_per_day=100), Rig("a")
    (key,) = callers("name=ann,key=1,team=t", per_key_tokens_per_day=100)
    ann = subject_caller("ann", team, None)
    bob = subject_caller("bob", team, SubjectSettings("bob", tokens_per_day=200))
    assert [is_refused(rig, x) for x in (key, ann, bob, bob)] == [False] * 4
    assert all(is_refused(rig, x) for x in (key, ann, bob))


@pytest.mark.parametrize(("team", "charged"), [({}, 1010), ({"cached_token_weight": 0.1}, 200)])
def test_cached_tokens_count_at_the_teams_weight(team, charged):
    rig, (key,) = Rig("a"), callers("key=1,team=t", tokens_per_minute=5000, **team)
    rig.send(ask(), key).finish(prompt_tokens=1000, cached_tokens=900, completion_tokens=10)
    assert rig.plane.quotas.left(rig.plane.quotas.of(key)).tokens.remaining == 5000 - charged
    assert used(rig) == {("t", "m"): [1, 1000, 900, 10]}


def test_running_requests_are_estimated_with_the_teams_usual_cache_hits():
    rig = Rig("a")
    (key,) = callers("key=1,team=t", tokens_per_minute=10_000, cached_token_weight=0)
    rig.send(ask(text(0, 4000)), key).finish(prompt_tokens=4000, cached_tokens=3800)
    assert all(rig.send(ask(text(0, 4000)), key).engine for _ in range(20))


@pytest.mark.parametrize("limit", ["tokens_per_minute", "tokens_per_day", "tokens_per_month"])
@pytest.mark.parametrize("team", ["", ",team=t"])
@pytest.mark.parametrize("order", ["b", "ba", "cab"])
def test_an_unnamed_keys_quota_follows_the_key_and_not_its_position(limit, team, order):
    def keys(secrets):
        specs = (f"key={secret},{limit}=100{team}" for secret in secrets)
        return dict(zip(secrets, callers(*specs), strict=True))

    rig = Rig("a")
    assert not is_refused(rig, keys("ab")["a"])
    assert {x: is_refused(rig, key) for x, key in keys(order).items()} == {
        x: x == "a" for x in order
    }


def test_a_key_keeps_its_spending_when_it_moves_and_its_new_team_does_not_inherit_it():
    def alice(fields):
        teams = TeamSettings("t", tokens_per_day=100), TeamSettings("u", tokens_per_day=100)
        return read_keys(AccessSettings((f"name=alice,{fields}",), teams))[0].caller

    rig = Rig("a")
    assert not is_refused(rig, alice("key=1,team=t"))
    assert is_refused(rig, alice("key=1,team=u,tokens_per_day=100"))
    assert is_refused(rig, alice("key=rotated,tokens_per_day=100"))
    assert not is_refused(rig, alice("key=1,team=u"))


@pytest.mark.parametrize("limit", ["tokens_per_day", "tokens_per_month"])
def test_a_limit_that_is_added_later_counts_what_was_spent(limit):
    rig = Rig("a")
    assert not is_refused(rig, *callers("key=1,team=t"))
    assert is_refused(rig, *callers("key=1,team=t", **{limit: 100}))
    assert is_refused(rig, *callers(f"key=1,team=t,{limit}=100"))
    assert not is_refused(rig, *callers("key=1,team=t", **{limit: 101}))


def test_lowering_a_limit_or_restoring_it_creates_no_debt():
    rig = Rig("a")
    assert not is_refused(rig, caller("t", tokens_per_minute=2_000_000), 1_000_000)
    assert rig.send(ask(), caller("t", tokens_per_minute=600)).failure.retry_after < 1
    assert not is_refused(rig, caller("t", max_concurrency=1))
    assert not is_refused(rig, caller("t", tokens_per_minute=600))


def test_background_requests_leave_their_team_room_for_interactive_ones():
    rig, team = Rig("a"), caller("t", requests_per_minute=8)
    batch = [rig.send(ask(priority=PRIORITY_BACKGROUND), team) for _ in range(8)]
    assert [bool(each.failure) for each in batch] == [False] * 5 + [True] * 3
    assert rig.send(ask(), team).engine

    team = caller("u", max_concurrency=1)
    batch = [rig.send(ask(priority=PRIORITY_BACKGROUND), team) for _ in range(2)]
    assert [bool(each.failure) for each in batch] == [False, True]
    assert [bool(rig.send(ask(), team).failure) for _ in range(2)] == [False, True]


def test_idle_quotas_are_dropped_and_spent_ones_are_kept():
    rig, spent = Rig("a"), caller("spent", tokens_per_minute=1)
    assert not is_refused(rig, spent)
    for number in range(5000):
        rig.plane.quotas.of(caller(str(number), max_concurrency=1))
    assert len(rig.plane.quotas.by_account) < 1100
    assert is_refused(rig, spent)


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
