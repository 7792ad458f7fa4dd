from tests.routing.rig import Rig, ask, caller, text
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_OVER_LIMIT, REASON_UNAVAILABLE
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW


def one_slot(**routing):
    rig = Rig(**routing)
    rig.add("a", capacity=1)
    return rig, rig.send()


def order_served(blocker, waiting):
    order = []
    blocker.finish()
    while waiting:
        (name,) = [name for name, sent in waiting.items() if sent.engine]
        waiting.pop(name).finish()
        order.append(name)
    return order


def test_classes_go_in_order_and_a_request_cannot_raise_the_class_of_its_key():
    rig, blocker = one_slot()
    waiting = {
        "low": rig.send(ask(priority=PRIORITY_LOW)),
        "pretender": rig.send(ask(priority=PRIORITY_HIGH), caller("batch", PRIORITY_LOW)),
        "normal": rig.send(),
        "high": rig.send(ask(), caller("live", PRIORITY_HIGH)),
    }
    assert order_served(blocker, waiting) == ["high", "normal", "low", "pretender"]


def test_a_flood_from_one_caller_does_not_delay_another():
    rig, blocker = one_slot()
    waiting = {f"flood {n}": rig.send(ask(), caller("flood")) for n in range(20)}
    rig.clock.advance(15)
    waiting |= {f"calm {n}": rig.send(ask(), caller("calm")) for n in range(3)}
    assert [name[0] for name in order_served(blocker, waiting)[:6]] == list("fcfcfc")


def test_short_prefills_go_first_but_only_for_a_while():
    rig, blocker = one_slot()
    waiting = {"long": rig.send(ask(text(0, 10_000))), "short": rig.send()}
    rig.clock.advance(4)
    waiting["late"] = rig.send()
    assert order_served(blocker, waiting) == ["short", "long", "late"]


def test_the_lowest_class_is_served_under_an_endless_stream_of_the_highest():
    rig, running = one_slot()
    low = rig.send(ask(priority=PRIORITY_LOW))
    while not low.has_ended and not low.engine:
        following = rig.send(ask(priority=PRIORITY_HIGH))
        rig.clock.advance(0.5)
        running.finish()
        running = following
    assert low.engine and rig.clock.now() == 10


def test_waiting_is_bounded_in_length_and_time():
    rig, blocker = one_slot(max_queue=2, max_waiting_time=5)
    leaver, stayer, extra = rig.send(), rig.send(), rig.send()
    assert extra.failure.reason == REASON_OVER_LIMIT
    leaver.job.cancel()
    rig.clock.advance(4.9)
    later = rig.send()
    assert not stayer.failure
    rig.clock.advance(0.2)
    assert stayer.failure.reason == REASON_UNAVAILABLE
    blocker.finish()
    assert (leaver.engine, later.engine) == ("", "a")


def test_a_request_that_must_wait_blocks_no_one_who_need_not():
    rig = Rig()
    rig.add("large", 10_000, capacity=1), rig.add("small", 100, capacity=1)
    long = [rig.send(ask(text(n, 1000), priority=PRIORITY_HIGH)) for n in range(2)]
    short = [rig.send(), rig.send()]
    short[0].finish()
    assert [sent.engine for sent in long + short] == ["large", "", "small", "small"]
    rig.add("medium", 5000)
    assert long[1].engine == "medium"


def backlogged(**routing):
    rig = Rig("ab", **routing)
    rig.measure(a=10_000, b=10_000)
    return rig, [rig.send(ask(text(n, 100_000))) for n in range(2)]


def test_a_held_request_takes_the_first_engine_to_finish_its_prefill():
    rig, running = backlogged()
    held = rig.send()
    assert not held.engine
    running[1].first_token()
    assert held.engine == running[1].engine


def test_a_hold_ends_without_any_word_from_the_engine():
    rig, _ = backlogged()
    held = rig.send()
    rig.clock.advance(9.8)
    assert not held.engine
    rig.clock.advance(0.2)
    assert held.engine


def test_holding_does_not_throttle_a_quick_engine_that_is_far_away():
    """Each answer takes the round trip of 0.1 s, however many are under way."""
    rig, running = Rig("a"), set()
    waiting = []
    for step in range(100):
        if step < 30 and step % 10 == 0:
            waiting.append(rig.send(ask(text(step, 8000))))
        if step == 30:
            waiting += [rig.send(ask(text(n + 100, 8000))) for n in range(30)]
        for sent in waiting:
            if sent.engine and sent not in running:
                running.add(sent)
                rig.clock.call_later(0.1, sent.finish)
        rig.clock.advance(0.02)
    assert all(sent.has_ended for sent in waiting)


def test_a_hold_never_fails_a_request():
    rig, _ = backlogged(max_queue=1, max_waiting_time=1)
    held, extra = rig.send(), rig.send()
    assert extra.engine and not held.engine
    rig.clock.advance(1)
    assert held.engine


def test_nothing_is_held_while_an_engine_is_idle_or_unmeasured():
    rig = Rig("ab")
    rig.measure(a=10_000, b=10_000)
    busy = rig.send(ask(text(0, 50_000)))
    assert rig.send(ask(text(0, 50_000) + "more")).engine == busy.engine
    assert "" not in Rig("a").spread(ask(text(n, 20_000)) for n in range(10))


def test_an_engine_that_was_busy_is_asked_again_while_the_others_are_full():
    rig, _ = one_slot()
    rig.add("b")
    sent = rig.send()
    sent.refuse(REASON_BUSY)
    rig.clock.advance(0.1)
    assert (sent.engine, sent.job.tries) == ("b", 2)


def test_after_a_restart_the_first_engine_to_return_does_not_get_all_that_waits():
    rig = Rig()
    waiting = [rig.send(ask(text(number, 1500))) for number in range(12)]
    rig.add("a", is_at_work=True)
    assert not any(each.engine for each in waiting)
    history = []
    for id, ago in enumerate([9, 6, 3]):
        history.append({"id": id, "seconds_ago": ago, "began": {"prefill_tokens": 1000}})
        history.append({"id": id, "seconds_ago": ago - 1, "first_token": {}})
    rig.beat("a", other_attempts=history)
    assert 0 < sum(bool(each.engine) for each in waiting) <= 2
