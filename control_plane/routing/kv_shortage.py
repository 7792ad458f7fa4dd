"""How much KV memory a model lacks, for metrics, logs and `explain`."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from control_plane.routing.demand import Demand
from control_plane.routing.target import Target


class Shortage(NamedTuple):
    #: The requests that wait for KV memory.
    requests: int
    #: How many more engines of average size would hold them as well as the live conversations.
    engines: int


def shortage_of(waiting: Sequence[Demand], targets: Sequence[Target]) -> Shortage:
    memories = [each.memory for each in targets if each.memory is not None]
    if not memories:
        return Shortage(len(waiting), 1)
    usable = sum(each.usable for each in memories)
    needed = sum(each.live_tokens for each in memories)
    needed += sum(demand.prompt.tokens for demand in waiting)
    engines = len({each.engine for each in targets if each.memory is not None})
    return Shortage(len(waiting), max(math.ceil(engines * (needed / usable - 1)), 1))
