"""One replica's log of fleet events, and the merging of several replicas' logs."""

from collections import deque
from collections.abc import Callable, Iterable

from control_plane.observe.wording import describe_event
from tokenplane.v1.history_pb2 import EVENT_KIND_ANSWERS_RESUMED, EventKind, FleetEvent

MAX_EVENTS = 2000
# Matching events within this many seconds are treated as one event seen by several replicas.
_DUPLICATE_SECONDS = 3.0
_MAX_CAUSE_LENGTH = 1000


class EventLog:
    def __init__(self, wall: Callable[[], float]) -> None:
        self._wall = wall
        self.events = deque[FleetEvent](maxlen=MAX_EVENTS)

    def add(
        self,
        kind: EventKind.ValueType,
        cause: str,
        engine: str = "",
        model: str = "",
        count: int = 0,
        *,
        replica: str = "",
        seconds_ago: float = 0.0,
        late_seconds: float = 0.0,
    ) -> FleetEvent:
        event = FleetEvent(
            kind=kind,
            cause=cause[:_MAX_CAUSE_LENGTH],
            engine=engine,
            model=model,
            count=count,
            replica=replica,
            late_seconds=late_seconds,
        )
        event.time.FromMicroseconds(round(max(self._wall() - seconds_ago, 0) * 1e6))
        self.events.append(event)
        return event


def merged(events: Iterable[FleetEvent]) -> list[FleetEvent]:
    """Sort events by time, combine duplicates and describe them. Each input has one observer."""
    result: list[FleetEvent] = []
    latest: dict[object, FleetEvent] = {}
    for event in sorted(events, key=lambda each: each.time.ToMicroseconds()):
        subject = _subject(event)
        if (first := latest.get(subject)) is not None and is_repeat(event, first):
            first.count += event.count
            first.replicas.extend(set(event.replicas).difference(first.replicas))
        else:
            result.append(first := FleetEvent())
            first.CopyFrom(event)
            latest[subject] = first
    for event in result:
        describe_event(event)
    return result


def is_repeat(event: FleetEvent, first: FleetEvent) -> bool:
    """Whether `event` belongs to `first`: another replica's report, or more resumed answers."""
    gap = abs(event.time.ToMilliseconds() - first.time.ToMilliseconds()) / 1000
    return (
        _subject(event) == _subject(first)
        and gap <= _DUPLICATE_SECONDS + max(event.late_seconds, first.late_seconds)
        and (event.kind == EVENT_KIND_ANSWERS_RESUMED or event.replicas[0] not in first.replicas)
    )


def _subject(event: FleetEvent) -> object:
    return event.kind, event.engine or event.replica or event.cause, event.model
