import json
from random import Random

import pytest

from benchmarks.routing.baselines import Smg
from benchmarks.routing.thunder_agent import ThunderAgent
from control_plane.routing.settings import RoutingSettings
from control_plane.simulator.conversations import Conversation, Turn, read_conversations
from control_plane.simulator.replay import Replay
from control_plane.simulator.report import FleetSize
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TraceError
from control_plane.simulator.traffic import ClosedLoop

ANY_LENGTH = SimulateSettings(min_turns=1)


def test_a_turn_shares_what_it_keeps_of_its_parent_and_conversations_share_their_tools():
    turns = [Turn(0, 40, 1, -1, 0), Turn(3, 55, 0, 0, 35), Turn(1, 30, 1, 0, 20)]
    (_, first), (pause, second), (_, third) = Conversation(turns, 10).requests(0, 10)
    assert (pause, second.output_tokens, len(second.blocks)) == (3, 1, 6)
    assert set(first.blocks) & set(second.blocks) == set(first.blocks[:3])
    assert set(second.blocks) & set(third.blocks) == set(first.blocks[:2])
    assert [each.is_last_turn for each in (first, second, third)] == [False, False, True]
    for tool_tokens, shared in (10, 1), (11, 0):
        _, other = next(Conversation(turns, tool_tokens).requests(1, 10))
        assert len(set(other.blocks) & set(first.blocks)) == shared


def test_conversations_are_cut_to_the_limits(tmp_path):
    turns = [[100, 1000 * n, 9000, n - 2, 0] for n in range(1, 9)]
    lines = [{"turns": turns}, {"turns": turns[:4]}]
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    [kept] = read_conversations(path, SimulateSettings(max_context_tokens=10_000))
    assert [turn[:3] for turn in kept.turns] == [(60, 1000 * n, 4000) for n in range(1, 7)]
    assert len(read_conversations(path, SimulateSettings(max_turns=5))[0].turns) == 5


def test_a_folder_of_kv_cache_tester_is_read(tmp_path):
    requests = [
        {"t": 0, "type": "s", "in": 200, "out": 5, "hash_ids": [1, 2, 3], "api_time": 2},
        {"t": 3, "type": "subagent", "requests": [{"t": 0, "in": 70, "out": 1, "hash_ids": [9]}]},
        {"t": 10, "type": "n", "in": 330, "out": 6, "hash_ids": [1, 2, 3, 4, 5]},
        {"t": 30, "in": 330, "out": 7, "hash_ids": [1, 2, 3, 4, 6], "think_time": 1.5},
        {"t": 31, "in": 200, "out": 8, "hash_ids": [7, 2, 3]},
    ]
    recording = {"id": "a", "block_size": 64, "tool_tokens": 100, "requests": requests}
    (tmp_path / "trace_0001.json").write_text(json.dumps(recording, indent=1))
    (tmp_path / "cache_hit_rates.txt").write_text("not a trace")
    turns = [(0, 200, 5, -1, 0), (8, 330, 6, 0, 192), (1.5, 330, 7, 1, 256), (1, 200, 8, -1, 0)]
    assert read_conversations(tmp_path, ANY_LENGTH) == [Conversation(turns, 100)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "no conversations"),
        ('{"turns": [[0, 1, 1, 0, 0]]}', "line 1: the parent of turn 0"),
        ('\n{"turns": [[-1, 1, 1, -1, 0]]}', r"line 2: .*turns\[0\]\[0\]"),
        ('{"turns": [[0, 1]]}', "length 5"),
    ],
)
def test_a_bad_file_names_the_cause(tmp_path, text, named):
    (path := tmp_path / "trace").write_text(text)
    with pytest.raises(TraceError, match=named):
        read_conversations(path, ANY_LENGTH)


def agents(count=16):
    """Their conversations need three times the memory of two small engines."""
    rng, conversations = Random(0), []
    for _ in range(count):
        size, turns = rng.randint(8_000, 16_000), []
        for turn in range(20):
            turns.append(Turn(rng.uniform(0, 8), size + 200, rng.randint(20, 80), turn - 1, size))
            size += 200
        conversations.append(Conversation(turns))
    return conversations


def play(policy=None, faster=1, max_hold_time=300, **given):
    settings = SimulateSettings(
        agents=16,
        conversations=32,
        speed=faster,
        prefill_rate=(1500 * faster,),
        step_time=0.02 / faster,
        step_time_per_token=0,
        **{"cache_tokens": 60_000} | given,
    )
    routing, fleet = RoutingSettings(max_hold_time=max_hold_time / faster), FleetSize(2)
    if policy is ThunderAgent:
        replay = ThunderAgent(settings, fleet)
    else:
        replay = Replay(settings, fleet, routing, policy)
    summary = replay.run(ClosedLoop(agents(), settings)).summary
    assert (summary.requests, summary.failed) == (32 * 20, 0)
    return summary


def conversation_time(policy=None, faster=1, **given):
    return play(policy, faster, **given).conversation.mean * faster


@pytest.fixture(scope="module")
def thrashing():
    return min(conversation_time(Smg()), conversation_time(max_hold_time=0))


@pytest.mark.parametrize(
    "changes",
    [{}, {"cache_reports": "none"}, {"faster": 40}, {"replicas": 3}, {"policy": ThunderAgent}],
    ids=["exact", "estimated", "compressed time", "three replicas", "ThunderAgent"],
)
def test_waiting_for_kv_memory_ends_the_thrashing(thrashing, changes):
    assert conversation_time(**changes) < 0.6 * thrashing


@pytest.mark.parametrize(
    ("reports", "announced"), [("exact", True), ("exact", False), ("none", False)]
)
def test_no_request_is_held_if_a_tier_has_the_evicted_conversations(reports, announced):
    tier = {"tier_tokens": 180_000, "announce_tier": announced, "cache_reports": reports}
    summary = play(**tier)
    assert summary == play(max_hold_time=0, **tier)
    assert summary.hit_rate > 0.85


def test_waiting_also_ends_the_thrashing_of_an_unannounced_tier_that_is_too_small():
    tier = {"cache_tokens": 40_000, "tier_tokens": 70_000, "announce_tier": False}
    assert conversation_time(**tier) < 0.7 * conversation_time(max_hold_time=0, **tier)
