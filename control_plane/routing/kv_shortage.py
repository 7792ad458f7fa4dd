"""How much KV memory a model lacks, as operators are told."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from control_plane.routing.demand import Demand
from control_plane.routing.ledger import Account


class Shortage(NamedTuple):
    #: How many wait for KV memory.
    requests: int
    #: How many more engines, of the mean size, would hold them beside what is live now.
    engines: int


def shortage_of(waiting: Sequence[Demand], accounts: Sequence[Account]) -> Shortage:
    memories = [each.memory for each in accounts if each.memory is not None]
    if not memories:
        return Shortage(len(waiting), 1)
    usable = sum(each.usable for each in memories)
    needed = sum(each.live_tokens for each in memories) + sum(d.prompt_tokens for d in waiting)
    engines = len({each.engine for each in accounts if each.memory is not None})
    return Shortage(len(waiting), max(math.ceil(engines * (needed / usable - 1)), 1))
