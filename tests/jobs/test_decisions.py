"""The recovery table, the states of a job, and the counting of retries."""

import pytest

from control_plane.jobs.observer import Observer
from control_plane.jobs.records import JobRecord, State
from control_plane.jobs.recovery import Retry, Situation, decide
from control_plane.jobs.retry_budget import RetryBudget
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from tests.harness.scripted import Asked, Scripted, chat, greet, raising
from tokenplane.v1 import error_pb2 as error

MID = {"mid_answer": True, "progressed": True}
COUNTED = Retry(restarts_wait=True, is_failure=True, needs_budget=True)


@pytest.mark.parametrize(
    ("reason", "facts", "expected"),
    [
        ("INVALID_REQUEST", {}, "why"),
        ("ENGINE_FAILED", {"failures": 1}, COUNTED),
        ("ENGINE_FAILED", {"failures": 2}, "why"),
        ("ENGINE_LOST", {}, COUNTED._replace(needs_budget=False)),
        ("TIMEOUT", MID, Retry(bars_engine=True, restarts_wait=True, is_break=True)),
        ("TIMEOUT", MID | {"breaks": 5}, "why; the request is given up after 6 engines"),
        (
            "ENGINE_FAILED",
            {"mid_answer": True, "failures": 9},
            COUNTED._replace(bars_engine=True, is_break=True),
        ),
        ("CONTEXT_EXCEEDED", {}, "why"),
        (
            "CONTEXT_EXCEEDED",
            {"context_limit": 99},
            Retry(min_context=100, needs_another_engine=True),
        ),
        ("UNSUPPORTED", {}, Retry(bars_engine=True, needs_another_engine=True)),
        ("SHUTTING_DOWN", MID | {"breaks": 5}, Retry(bars_engine=True, restarts_wait=True)),
        ("BUSY", {"again": True}, Retry()),
        ("BUSY", {"again": True, "overdue_after": 30}, "the engines were busy for 30 s"),
    ],
)
def test_what_follows_each_failure(reason, facts, expected):
    failure = Failure(error.Reason.Value(f"REASON_{reason}"), "why")
    decision = decide(Situation(failure, **facts), ControlSettings())
    assert getattr(decision, "message", decision) == expected


def test_retries_that_cannot_be_refused_spend_the_budget_but_leave_half():
    budget = RetryBudget(0)
    budget.charge(0, 10_000)
    assert sum(budget.withdraw(0) for _ in range(1000)) == 50


class Ended(Observer, list):
    def ended(self, job, failure):
        self.append((job.retries, job.resumptions))


async def test_a_job_passes_its_states_and_every_kind_of_retry_is_counted(start, monkeypatch):
    async def sends_twice(attempt):
        attempt.count_retry()
        await greet(attempt)

    fleet, ended, states, move_to = await start(retry_delay=0), Ended(), [], JobRecord.move_to
    monkeypatch.setattr(
        JobRecord, "move_to", lambda *both: states.append(both[1]) or move_to(*both)
    )
    fleet.plane.observers.append(ended)
    reasons = (error.REASON_BUSY, error.REASON_ENGINE_FAILED)
    scripts = [*(raising(Failure(reason, "no")) for reason in reasons), sends_twice]
    request = chat()
    request.moved = True
    asked = Asked(fleet.server.inference, request)
    await fleet.add(Scripted(lambda attempt: scripts.pop(0)(attempt)))
    assert ((await asked).said, ended) == ("hello", [(4, 0)])
    again = [State.BACKING_OFF, State.QUEUED, State.RUNNING]
    assert states == [State.WAITING_FOR_MODEL, *again[1:], *again, *again, State.ENDED]
