import pytest

from control_plane.fleet import engine
from control_plane.fleet.link import Link
from control_plane.health.poison import PoisonList
from control_plane.health.stalls import StallDetector
from control_plane.health.trials import Trials
from control_plane.jobs.attempt import Attempt
from control_plane.jobs.job import Job
from control_plane.jobs.split_attempt import SplitAttempt
from control_plane.queue.scheduler import Scheduler
from control_plane.services.multiplex import Multiplex
from data_plane.answers import replay
from data_plane.answers.hold import Hold
from data_plane.answers.transcript import Transcript
from data_plane.contract.failure import Failure
from tests.faults.world import World
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST


@pytest.mark.parametrize("first", range(0, 100, 25))
def test_the_guarantees_hold_under_faults(first):
    resumed = handed_off = preempted = 0
    for seed in range(first, first + 25):
        try:
            world = World(seed).run()
        except Exception as problem:
            problem.add_note(f"replay: python -m tests.faults --first {seed} --seeds 1")
            raise
        resumed += world.resumed
        handed_off += world.handed_off
        preempted += world.preempted
    assert resumed > 50
    assert handed_off > 50
    assert preempted > 10


def test_a_seed_replays():
    assert World(7).run().history == World(7).run().history != World(8).run().history


def forget_a_token(write_resume):
    def planted(self):
        resume = write_resume(self)
        for progress in resume.choices:
            del progress.token_ids[-1:]
        return resume

    return planted


def keep_failed_leases(release):
    def planted(self, lease, waits, outcome):
        if not isinstance(outcome, Failure):
            release(self, lease, waits, outcome)

    return planted


def end_twice(fail):
    def planted(self, failure):
        fail(self, failure)
        self.answer.end(failure.end())

    return planted


def compare_only_lengths(rest_of):
    def planted(self, kind, text):
        old, at = self._texts.get(kind, ("", 0))
        return rest_of(self, kind, old[at : at + len(text)] + text[len(old) - at :])

    return planted


def let_go_at_once(keep):
    return lambda self, piece, size: keep(self, piece, 1 << 30)


def cut_instead(_):
    return lambda self, first: first.legs[-1].fail(Failure(REASON_ENGINE_LOST, "it hangs"))


def do_nothing(_):
    return lambda *_, **__: ""


@pytest.mark.parametrize(
    ("owner", "name", "plant", "broken"),
    [
        (Transcript, "write_resume", forget_a_token, "tokens"),
        (replay._Expected, "rest_of", compare_only_lengths, "tokens"),
        (Hold, "_buffer", let_go_at_once, "calls"),
        (Job, "fail", end_twice, "one ending"),
        (Scheduler, "release", keep_failed_leases, "leases|progress"),
        (SplitAttempt, "_release", do_nothing, "held KV"),
        (Link, "cancel", do_nothing, "leases|held KV|progress"),
        (engine, "_halt_reason", do_nothing, "drain"),
        (Link, "check", do_nothing, "progress"),
        (Attempt, "check", do_nothing, "progress|hung"),
        (StallDetector, "abandoned", do_nothing, "hung"),
        (Job, "_start_hedge", cut_instead, "progress"),
        (PoisonList, "merge", do_nothing, "poison"),
        (Trials, "take_turn", do_nothing, "poison"),
        (Multiplex, "_report", do_nothing, "progress"),
    ],
)
def test_a_planted_fault_is_caught(monkeypatch, owner, name, plant, broken):
    monkeypatch.setattr(owner, name, plant(getattr(owner, name)))
    with pytest.raises(AssertionError, match=f"^({broken}):"):
        for world in map(World, range(50)):
            # A facade's stream would trip over a second ending before its client could see it.
            if not (plant is end_twice and world.facade):
                world.run()
