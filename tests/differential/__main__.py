"""Run many seeds, or replay one: python -m tests.differential [--first SEED] [--seeds COUNT]"""

import argparse
import logging
import sys

from tests.differential.runs import violations
from tests.differential.workloads import kind_of

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--first", type=int, default=0)
parser.add_argument("--seeds", type=int, default=350)
arguments = parser.parse_args()

if arguments.seeds > 1:
    logging.disable(logging.WARNING)
failed = 0
for seed in range(arguments.first, arguments.first + arguments.seeds):
    if errors := violations(seed):
        failed += 1
        print(f"Seed {seed} ({kind_of(seed).__name__}): {len(errors)} requests, as {errors[0]}")
print(f"{arguments.seeds - failed} of {arguments.seeds} seeds passed")
sys.exit(bool(failed))
