"""Run many seeds, or replay one: python -m tests.faults [--first SEED] [--seeds COUNT]"""

import argparse
import logging
from collections import Counter

from tests.faults.world import World

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=10_000)
arguments = parser.parse_args()

logging.disable(logging.WARNING)
counts = Counter()
for seed in range(arguments.first, arguments.first + arguments.seeds):
    try:
        world = World(seed).run()
    except Exception:
        print(f"Seed {seed} failed. Replay it: python -m tests.faults --first {seed} --seeds 1")
        raise
    counts.update(client.outcome for client in world.clients)
    counts.update({"(resumptions)": world.resumed, "(hand-offs)": world.handed_off})
print(f"{arguments.seeds} seeds passed:", dict(counts.most_common()))
