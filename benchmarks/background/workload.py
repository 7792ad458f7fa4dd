"""The interactive traffic, the batch, and the figures that compare two runs."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from random import Random
from statistics import quantiles
from typing import NamedTuple

from benchmarks.background.engine import Speeds

ENGINES = 2
FLAT = Speeds()
SLOWING = Speeds(step_seconds=0.015, seconds_per_request=0.0005)
HEADER = (
    "| Run | p95 TTFT (ms) | Ratio | ITL (ms) | Ratio | Idle slot time used | Generated twice |\n"
    + "|---" * 7
    + "|"
)


class Ask(NamedTuple):
    at: float
    prompt: str
    max_tokens: int


@dataclass(frozen=True)
class Workload:
    """Lengths are in tokens, and each pair is the range of a uniform distribution."""

    rate: float = 4.0
    prompt: tuple[int, int] = (200, 4000)
    answer: tuple[int, int] = (100, 300)
    #: A line is a prefix that all share, and a question.
    line_prefix: int = 512
    line_question: tuple[int, int] = (100, 300)
    line_answer: tuple[int, int] = (200, 600)

    def interactive(self, seconds: float, salt: str, seed: int = 0) -> Iterator[Ask]:
        """Poisson arrivals. With another `salt`, the same requests share no cached prefix."""
        rng, at = Random(seed), 0.0
        while (at := at + rng.expovariate(self.rate)) < seconds:
            prompt = f"{salt} {at} ".ljust(4 * rng.randint(*self.prompt), "i")
            yield Ask(at, prompt, rng.randint(*self.answer))

    def line(self, number: int) -> Ask:
        rng = Random(number)
        question = f"#line {number}#".ljust(4 * rng.randint(*self.line_question), "q")
        return Ask(0, "p" * 4 * self.line_prefix + question, rng.randint(*self.line_answer))


@dataclass
class Run:
    """What was measured after the warm-up."""

    ttfts: list[float] = field(default_factory=list)
    #: The time between the first and last tokens of interactive answers, and the gaps in it.
    decode_seconds: float = 0.0
    gaps: int = 0
    idle_share_used: float = 0.0
    #: For each finished line: its tokens, and how many the engines generated for it.
    answered: dict[int, int] = field(default_factory=dict)
    generated: Counter[int] = field(default_factory=Counter)

    def add(self, sent_at: float, first_at: float, ended_at: float, tokens: int) -> None:
        self.ttfts.append(first_at - sent_at)
        self.decode_seconds += ended_at - first_at
        self.gaps += tokens - 1

    def count_slots(self, total: float, interactive: float, batch: float) -> None:
        self.idle_share_used = batch / (total - interactive)

    @property
    def ttft(self) -> float:
        return quantiles(self.ttfts, n=20)[-1]

    @property
    def itl(self) -> float:
        return self.decode_seconds / self.gaps

    @property
    def generated_twice(self) -> float:
        answered = sum(self.answered.values())
        return sum(self.generated[line] for line in self.answered) / answered - 1 if answered else 0

    def row(self, name: str, alone: "Run") -> str:
        return (
            f"| {name} | {1000 * self.ttft:.0f} | {self.ttft / alone.ttft:.2f} "
            f"| {1000 * self.itl:.1f} | {self.itl / alone.itl:.2f} "
            f"| {self.idle_share_used:.0%} | {self.generated_twice:.2%} |"
        )
