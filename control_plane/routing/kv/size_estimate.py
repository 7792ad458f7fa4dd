"""Checks the KV memory model against an engine's real cache hits, and learns its true size.

An engine may keep evicted KV in a tier that it does not report, such as an external cache. So the
samples that the model evicts are remembered for a while, like the ghost entries of an ARC cache.
When a prompt returns for them, its cache hit decides:

- A hit: the cache is larger than the model. The model grows by those tokens.
- A miss: evictions really cause recomputation. Only then is waiting for KV memory of any use.

A miss on tokens that the model still has shrinks it again, but not below the reported size.
"""

from collections import OrderedDict
from collections.abc import Iterable
from itertools import repeat, takewhile
from typing import NamedTuple

from control_plane.admission.prompt import BLOCK_TOKENS
from data_plane.contract.other_attempts import BLOCKS_PER_SAMPLE

#: The tokens that one sampled block hash stands for.
SAMPLE_TOKENS = BLOCKS_PER_SAMPLE * BLOCK_TOKENS
# Engines count in their own tokens and blocks, so a shorter range proves neither a hit nor a miss.
_MIN_TEST_TOKENS = 2 * SAMPLE_TOKENS
# The weight of the latest test in the miss rate. Two misses in a row take it from 0 to over a half.
_TEST_WEIGHT = 0.3
# The model grows to at most this many times the reported size, which bounds the router's memory.
_MAX_GROWTH = 32


class Prediction(NamedTuple):
    """What the model expects for a prompt: a hit on `cached` tokens, then a miss on `evicted`."""

    cached: int
    evicted: int


class SizeEstimate:
    def __init__(self) -> None:
        #: The cache's size, as a multiple of the reported one.
        self.growth = 1.0
        self._ghosts: OrderedDict[int, None] = OrderedDict()
        self._miss_rate = 0.0

    @property
    def evictions_miss(self) -> bool:
        """Whether the engine has lately recomputed most of the evicted tokens that returned."""
        return self._miss_rate > 0.5

    def evicted(self, samples: Iterable[int], size: int) -> None:
        ghosts = self._ghosts
        ghosts.update(zip(samples, repeat(None)))
        for _ in range(len(ghosts) - size // SAMPLE_TOKENS):
            ghosts.popitem(last=False)

    def clear(self) -> None:
        self._ghosts.clear()

    def predict(self, samples: list[int], matched: int) -> Prediction:
        """Record a prompt that is being sent, of which the model has `matched` samples."""
        returned = list(takewhile(self._ghosts.__contains__, samples[matched:]))
        for sample in returned:
            self._ghosts.pop(sample, None)
        return Prediction(matched * SAMPLE_TOKENS, len(returned) * SAMPLE_TOKENS)

    def learn(self, predicted: Prediction, cached: float, error: float, reported_size: int) -> bool:
        """Apply the real cache hit, which is known to within `error` tokens.

        Returns whether the engine still had the tokens that the model had evicted.
        """
        significant, surplus = max(_MIN_TEST_TOKENS, 2 * error), cached - predicted.cached
        is_hit = False
        if predicted.evicted >= significant:
            is_hit = surplus > predicted.evicted / 2
            self._miss_rate += _TEST_WEIGHT * ((not is_hit) - self._miss_rate)
        if is_hit or surplus <= -significant:
            growth = self.growth + min(surplus, predicted.evicted) / reported_size
            self.growth = min(max(growth, 1), _MAX_GROWTH)
        return is_hit
