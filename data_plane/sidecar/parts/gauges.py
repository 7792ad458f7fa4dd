"""An engine's load, read from its Prometheus metrics."""

import contextlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.profile_pb2 import Load


@dataclass(frozen=True)
class Gauges:
    """For each field of `Load`, a regular expression that matches its gauge's name."""

    running: str
    waiting: str
    kv_usage: str = ""
    #: The label that identifies the data-parallel rank.
    rank_label: str = ""
    #: The counters of computed tokens, whose series are summed.
    computed_tokens: str = ""

    def read(self, metrics: str) -> Load:
        """Compute the load from a Prometheus metrics page.

        A rank may have several series of one gauge, one per priority or per GPU. They count the
        same requests, so the largest value is used.
        """
        by_rank: defaultdict[int, dict[str, float]] = defaultdict(dict)
        for field in ("running", "waiting", "kv_usage"):
            for rank, value in self._series(getattr(self, field), metrics):
                by_rank[rank][field] = max(value, by_rank[rank].get(field, 0))
        load = total_of([_load_of(by_rank[rank]) for rank in sorted(by_rank)])
        tokens = sum(value for _, value in self._series(self.computed_tokens, metrics))
        load.computed_tokens = int(min(tokens, 2**63))
        return load

    def _series(self, name: str, metrics: str) -> Iterator[tuple[int, float]]:
        for sample in _samples(name, metrics) if name else ():
            rank = sample.labels.get(self.rank_label, "")
            if 0 <= sample.value < math.inf:
                yield int(rank) if rank.isdecimal() and len(rank) < 10 else 0, sample.value


def labels_of(name: str, metrics: str) -> list[dict[str, str]]:
    """The labels of each series of a metric."""
    return [sample.labels for sample in _samples(name, metrics)]


def largest_of(name: str, metrics: str) -> float | None:
    """The largest valid value among a metric's series."""
    values = (sample.value for sample in _samples(name, metrics))
    return max((value for value in values if 0 <= value < math.inf), default=None)


def _samples(name: str, metrics: str) -> Iterator[Sample]:
    """The samples whose metric name matches the pattern `name`. Malformed lines are skipped.

    Only the matching lines are parsed: a whole vLLM page takes about 15 ms, which would stall
    token streams at each of up to four polls a second.
    """
    for line in re.findall(rf"\n((?:{name})[{{ ].*)", f"\n{metrics}"):
        with contextlib.suppress(ValueError, IndexError):
            for family in text_string_to_metric_families(line):
                yield from family.samples


def total_of(ranks: Sequence[Load]) -> Load:
    """The load of a whole engine. Its KV usage is that of the fullest rank."""
    running, waiting, kv_usage = (
        [getattr(load, field) for load in ranks if load.HasField(field)]
        for field in ("running", "waiting", "kv_usage")
    )
    return Load(
        running=uint32_or_zero(sum(running)) if running else None,
        waiting=uint32_or_zero(sum(waiting)) if waiting else None,
        kv_usage=max(kv_usage, default=None),
        ranks=ranks if len(ranks) > 1 else (),
    )


def _load_of(values: dict[str, float]) -> Load:
    return Load(
        running=uint32_or_zero(round(values["running"])) if "running" in values else None,
        waiting=uint32_or_zero(round(values["waiting"])) if "waiting" in values else None,
        kv_usage=min(values["kv_usage"], 1.0) if "kv_usage" in values else None,
    )
