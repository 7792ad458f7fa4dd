import json
import subprocess
import sys

import pytest


@pytest.fixture
def simulate(tmp_path):
    lines = [
        {"timestamp": 1000 * n, "input_length": 1024, "output_length": 9, "hash_ids": [n % 3, 9]}
        for n in range(12)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, lines)))
    turns = [[5, 2048 * n, 9, n - 2, 2048 * (n - 1)] for n in range(1, 6)]
    (tmp_path / "agents").write_text(json.dumps({"id": "a", "turns": turns}))
    (tmp_path / "bad").write_text(json.dumps(lines[0]) + "\n{}")

    def simulate(words):
        command = [sys.executable, "-m", "tokenplane", "simulate", *words.split()]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    return simulate


def test_json_has_a_run_for_each_policy(simulate):
    done = simulate("trace --json --engines 2 --policy cache_aware --policy round_robin")
    runs = json.loads(done.stdout)["runs"]
    assert {run["policy"]: run["hit_rate"] for run in runs} == {
        "cache_aware": 0.75,
        "round_robin": 0.5,
    }
    assert runs[0]["first_token"].keys() == {"mean", "p50", "p99", "longest"}
    assert "simulating round_robin on 2 mixed" in done.stderr


def test_a_goal_gives_a_table_an_answer_and_a_plot(simulate, tmp_path):
    done = simulate("trace --engines 2 --goal-first-token 1 --plot plot.png")
    assert "0.750" in done.stdout and "cache_aware: the goal needs 1 mixed" in done.stdout
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_agents_get_the_time_of_a_conversation(simulate):
    [run] = json.loads(simulate("agents --agents 2 --engines 1 --json").stdout)["runs"]
    assert run["requests"] == 2 * 4 * 5 and 20 < run["conversation"]["mean"] < 25
    assert "conversation (s)" in simulate("agents --agents 2 --replicas 2").stdout


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("bad", "line 2"),
        ("agents", "--agents"),
        (".", "--agents"),
        ("trace --agents 2", "without --agents"),
        ("agents --agents 1 --min-turns 6", "--min-turns"),
        ("trace --prefill 1", "--decode"),
        ("trace --plot plot.txt", ".png"),
    ],
)
def test_a_mistake_gets_one_line(simulate, words, named):
    done = simulate(words)
    assert done.returncode and named in done.stderr and len(done.stderr.splitlines()) == 1
