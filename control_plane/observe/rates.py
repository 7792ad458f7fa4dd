"""One hour of request counts and latency histograms for each model.

Counts are kept in ten-second slices. The slices are aligned to wall-clock time, so that the slices
of different replicas can be added together.
"""

import math
from array import array
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import chain

from control_plane.observe.latency import add_latency, compute_percentiles
from data_plane.contract.names import OTHER_FIELDS, OTHER_MODELS, UNKNOWN_MODEL, field_label
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.history_pb2 import Period

SLICE_SECONDS, KEPT_SECONDS = 10, 3600
#: The period of the rates and percentiles that `status` and the dashboard show as one figure.
RECENT_SECONDS = 300
_MAX_MODELS = 64
_MAX_LABELS, _MAX_LABEL_LENGTH = 8, 100
_COUNTS = ("requests", "failures", "resumptions", "prompt_tokens", "cached_tokens", "output_tokens")
_LATENCIES = ("first_token", "duration")
_REASON_LABELS = {value: name.removeprefix("REASON_").lower() for name, value in Reason.items()}
_LABELLED = ("relayed", "unknown_models", "refusals")


class Slice:
    __slots__ = ("_packed", "start", *_COUNTS, *_LATENCIES, *_LABELLED)

    def __init__(self, start: int) -> None:
        self.start = start
        self.requests = self.failures = self.resumptions = 0
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        #: Histograms, as counts by bucket (see latency.py).
        self.first_token: dict[int, int] = {}
        self.duration: dict[int, int] = {}
        self._packed: dict[str, array[int]] = {}
        #: Counts by label, as `Period` describes them.
        self.relayed: dict[str, int] = {}
        self.unknown_models: dict[str, int] = {}
        self.refusals: dict[str, int] = {}

    def count_relay(self, cause: str) -> None:
        _count(self.relayed, field_label(cause, self.relayed, _MAX_LABELS), 1)

    def count_unknown_model(self, name: str) -> None:
        _count(self.unknown_models, name[:_MAX_LABEL_LENGTH], 1)

    def count_refusal(self, reason: Reason.ValueType) -> None:
        _count(self.refusals, _REASON_LABELS.get(reason, OTHER_FIELDS), 1)

    def pack(self) -> None:
        """Compact the histograms of a finished slice to about a tenth of their memory."""
        for name in _LATENCIES:
            self._packed[name] = array("I", chain.from_iterable(getattr(self, name).items()))
            getattr(self, name).clear()

    def buckets(self, name: str) -> Iterable[tuple[int, int]]:
        if (packed := self._packed.get(name)) is not None:
            return zip(packed[::2], packed[1::2], strict=True)
        buckets: Mapping[int, int] = getattr(self, name)
        return buckets.items()


class Rates:
    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall, self.began = wall, wall()
        self.by_model: dict[str, deque[Slice]] = {}

    def now(self, model: str) -> Slice:
        """The current slice for `model`. Models beyond the limit share one entry."""
        now, model = self._wall(), model or UNKNOWN_MODEL
        if (slices := self.by_model.get(model)) is None:
            name = model if len(self.by_model) < _MAX_MODELS else OTHER_MODELS
            slices = self.by_model.setdefault(name, deque())
        if not slices or now >= slices[-1].start + SLICE_SECONDS:
            if slices:
                slices[-1].pack()
            slices.append(Slice(int(now // SLICE_SECONDS * SLICE_SECONDS)))
        return slices[-1]

    def expire(self) -> None:
        oldest = self._wall() - KEPT_SECONDS - SLICE_SECONDS
        for model, slices in list(self.by_model.items()):
            while slices and slices[0].start < oldest:
                slices.popleft()
            if not slices:
                del self.by_model[model]

    def periods(self, model: str, span: float, step: float) -> list[Period]:
        """The last `span` seconds as consecutive periods of `step`, rounded up to whole slices."""
        step, now = math.ceil(step / SLICE_SECONDS) * SLICE_SECONDS, self._wall()
        first = int(max(now - span, self.began) // step * step)
        held: dict[int, list[Slice]] = {start: [] for start in range(first, int(now) + 1, step)}
        for each in self.by_model.get(model, ()):
            held.get(each.start // step * step, []).append(each)
        return [self._period(start, min(start + step, now), held[start]) for start in held]

    def recent(self, model: str, span: float) -> Period:
        now = self._wall()
        start = int((now - span) // SLICE_SECONDS * SLICE_SECONDS)
        return self._period(
            start, now, [x for x in self.by_model.get(model, ()) if x.start >= start]
        )

    def _period(self, start: int, end: float, slices: list[Slice]) -> Period:
        period = Period(seconds=max(end - max(start, self.began), 0))
        period.start.FromSeconds(start)
        for name in _COUNTS:
            setattr(period, name, sum(getattr(each, name) for each in slices))
        for name in _LATENCIES:
            buckets = Counter[int]()
            for bucket, count in chain.from_iterable(each.buckets(name) for each in slices):
                buckets[bucket] += count
            if buckets:
                getattr(period, name).buckets.update(buckets)
        for each in slices:
            _add_labelled(period, each)
        return period


def add_period(total: Period, more: Period) -> None:
    """Add `more` to `total`. Both cover the same time, for other models or replicas."""
    if more.seconds >= total.seconds:
        total.seconds = more.seconds
        total.start.CopyFrom(more.start)
    for name in _COUNTS:
        setattr(total, name, getattr(total, name) + getattr(more, name))
    for name in _LATENCIES:
        add_latency(getattr(total, name), getattr(more, name))
    _add_labelled(total, more)


def _add_labelled(total: Period, more: Period | Slice) -> None:
    for name in _LABELLED:
        for label, count in getattr(more, name).items():
            _count(getattr(total, name), label, count)


def _count(counts: MutableMapping[str, int], label: str, count: int) -> None:
    """Clients choose the labels, so their number is limited."""
    label = label if label in counts or len(counts) < _MAX_LABELS else OTHER_FIELDS
    counts[label] = counts.get(label, 0) + count


def summed(periods: Iterable[Period]) -> list[Period]:
    """Add up periods with the same start time, and return them in order."""
    totals: dict[int, Period] = {}
    for period in periods:
        add_period(totals.setdefault(period.start.seconds, Period()), period)
    return [totals[start] for start in sorted(totals)]


def finalize(period: Period) -> None:
    """Replace the histograms with percentiles, after which nothing can be added."""
    for name in _LATENCIES:
        if period.HasField(name):  # type: ignore[arg-type]
            compute_percentiles(latency := getattr(period, name))
            latency.ClearField("buckets")
