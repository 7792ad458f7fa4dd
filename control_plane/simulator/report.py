"""The results of a simulation run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Self

from msgspec import Struct


class Latency(Struct, frozen=True):
    """Latency statistics, in seconds."""

    mean: float
    p50: float
    p99: float
    longest: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> Self:
        ranked = sorted(samples) or [0.0]
        p50, p99 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99))
        return cls(fmean(ranked), p50, p99, ranked[-1])


@dataclass
class Samples:
    """Latencies in seconds, with one entry per successful request."""

    first_token: list[float] = field(default_factory=list)
    per_token: list[float] = field(default_factory=list)
    whole: list[float] = field(default_factory=list)

    def add(self, arrival: float, first_token: float, end: float, output_tokens: int) -> None:
        self.first_token.append(first_token - arrival)
        self.whole.append(end - arrival)
        if output_tokens > 1:
            self.per_token.append((end - first_token) / (output_tokens - 1))


class FleetSize(Struct, frozen=True):
    """How many engines have each role."""

    mixed: int = 0
    prefill: int = 0
    decode: int = 0

    @property
    def engines(self) -> int:
        return self.mixed + self.prefill + self.decode

    def __str__(self) -> str:
        counts = {"mixed": self.mixed, "prefill": self.prefill, "decode": self.decode}
        return " + ".join(f"{count} {role}" for role, count in counts.items() if count)


class Summary(Struct, frozen=True):
    """The results of one routing policy on one fleet."""

    policy: str
    fleet: FleetSize
    requests: int
    failed: int
    #: The share of prompt blocks that engines found in their caches.
    hit_rate: float
    first_token: Latency
    #: Inter-token latency (ITL), averaged within each request.
    per_token: Latency
    #: From arrival to the last token.
    whole: Latency
    #: From a conversation's first request to its last answer, if agents were replayed.
    conversation: Latency | None = None


@dataclass(frozen=True)
class Result:
    summary: Summary
    samples: Samples
