"""What a workload measured, how it compares with its targets, and its Markdown."""

import statistics
from collections.abc import Iterable, Sequence

from msgspec import Struct

#: One round's figures, by column.
Sample = dict[str, float]
#: The column of answers that failed or were corrupted. Unlike the others it is summed.
FAULTS = "faults"


class Target(Struct):
    what: str
    measured: float
    limit: float

    @property
    def met(self) -> bool:
        return self.measured <= self.limit


class Result(Struct):
    title: str
    #: What the rows are.
    subject: str = "router"
    rounds: dict[str, list[Sample]] = {}
    targets: list[Target] = []

    def add(self, row: str, sample: Sample) -> None:
        self.rounds.setdefault(row, []).append(sample)

    def values(self, row: str, column: str) -> list[float]:
        return [sample[column] for sample in self.rounds.get(row, ()) if column in sample]

    def figure(self, row: str, column: str) -> float | None:
        """The median of the rounds, or None if that was not measured."""
        if not (values := self.values(row, column)):
            return None
        return sum(values) if column == FAULTS else statistics.median(values)

    @property
    def faults(self) -> int:
        return int(sum(self.figure(row, FAULTS) or 0 for row in self.rounds))

    def target(
        self, what: str, measured: float | None, limit: float, of: float | None = 1.0
    ) -> None:
        """Check `measured` / `of` against `limit`, unless the run left one of them out."""
        if measured is not None and of:
            self.targets.append(Target(what, measured / of, limit))

    def markdown(self) -> str:
        samples = [sample for rounds in self.rounds.values() for sample in rounds]
        names = dict.fromkeys(column for sample in samples for column in sample)
        columns = sorted(names, key=lambda column: (not column.endswith("µs"), column == FAULTS))
        rows = [
            [row, *(number(self.figure(row, column)) for column in columns)] for row in self.rounds
        ]
        return f"### {self.title}\n\n{_table([self.subject, *columns], rows)}"


def targets_markdown(results: Iterable[Result]) -> str:
    rows = [
        [target.what, number(target.measured), f"{target.limit:g}", _verdict(target)]
        for result in results
        for target in result.targets
    ]
    return f"### Targets\n\n{_table(['target', 'measured', 'at most', 'verdict'], rows)}"


def number(value: float | None) -> str:
    """Three significant digits, or all those before the point."""
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _verdict(target: Target) -> str:
    return "met" if target.met else "**missed**"


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, cells)) for cells in zip(head, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]

    def line(cells: Sequence[str]) -> str:
        padded = [cells[0].ljust(widths[0]), *map(str.rjust, cells[1:], widths[1:])]
        return f"| {' | '.join(padded)} |\n"

    return "".join(map(line, [head, rule, *rows]))
