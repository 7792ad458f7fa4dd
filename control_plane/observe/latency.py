"""Latency histograms with exponential buckets, each 10% wider than the last.

Unlike percentiles, histograms from several replicas can be added together.
"""

import math

from tokenplane.v1.history_pb2 import Latency

_SHORTEST, _GROWTH = 1e-4, 1.1
_PER_LOG = 1 / math.log(_GROWTH)


def bucket_of(seconds: float) -> int:
    return round(math.log(seconds / _SHORTEST) * _PER_LOG) if seconds > _SHORTEST else 0


def add_latency(total: Latency, more: Latency) -> None:
    for bucket, count in more.buckets.items():
        total.buckets[bucket] += count


def compute_percentiles(latency: Latency) -> None:
    """Compute the count and the percentiles from the buckets."""
    latency.count, seen = sum(latency.buckets.values()), 0
    wanted = [("p99", 0.99), ("p95", 0.95), ("p50", 0.5)]
    for bucket, count in sorted(latency.buckets.items()):
        seen += count
        while wanted and seen >= wanted[-1][1] * latency.count:
            setattr(latency, wanted.pop()[0], float(f"{_SHORTEST * _GROWTH**bucket:.3g}"))
