"""Traces of other shapes: derived from a real one, or made up."""

import itertools
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

from control_plane.simulator.trace import TracedRequest

#: The reference set-up: this many engines, and the trace at this multiple of its speed.
ENGINES = 8
SPEED = 2.4
_BLOCK_TOKENS = 512


def sped_up(trace: Sequence[TracedRequest], speed: float) -> list[TracedRequest]:
    return [replace(request, arrival=request.arrival / speed) for request in trace]


def sharing_only(trace: Sequence[TracedRequest], prefix_blocks: int) -> list[TracedRequest]:
    """Rewrite requests to share nothing but a new prefix, which may be empty."""
    fresh = itertools.count(prefix_blocks)
    return [
        replace(
            request,
            prompt_tokens=request.prompt_tokens + prefix_blocks * _BLOCK_TOKENS,
            blocks=(*range(prefix_blocks), *itertools.islice(fresh, len(request.blocks))),
        )
        for request in trace
    ]


@dataclass(frozen=True)
class Shape:
    """Poisson arrivals. A request continues a recent one, or opens with a prefix (Zipf)."""

    requests_per_second: float
    prefixes: int
    prefix_blocks: int
    #: The median number of blocks after the prefix. Their distribution is log-normal.
    median_blocks: float
    continued_share: float
    mean_output_tokens: int

    def trace(self, requests: int, seed: int = 0) -> list[TracedRequest]:
        rng, fresh = random.Random(seed), itertools.count()
        prefixes = [
            tuple(itertools.islice(fresh, self.prefix_blocks)) for _ in range(self.prefixes)
        ]
        weights = [1 / rank for rank in range(1, self.prefixes + 1)]
        recent: deque[tuple[int, ...]] = deque(maxlen=300)
        trace, arrival = [], 0.0
        for _ in range(requests):
            if recent and rng.random() < self.continued_share:
                recent.rotate(rng.randrange(len(recent)))
                blocks, added = recent.pop(), rng.randint(1, 3)
            else:
                blocks = rng.choices(prefixes, weights)[0]
                added = max(int(self.median_blocks * rng.lognormvariate(0, 0.6)), 1)
            blocks += tuple(itertools.islice(fresh, added))
            recent.append(blocks)
            arrival += rng.expovariate(self.requests_per_second)
            output_tokens = 2 + int(rng.expovariate(1 / self.mean_output_tokens))
            trace.append(TracedRequest(arrival, len(blocks) * _BLOCK_TOKENS, output_tokens, blocks))
        return trace


AGENTS = Shape(22, 20, 8, 4.5, 0.8, 150)
