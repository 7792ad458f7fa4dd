"""The text of events and timeline steps. The CLI and the dashboard both display it unchanged."""

from google.protobuf.duration_pb2 import Duration

from data_plane.contract.wording import counted, seconds_text, waits_for
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.history_pb2 import TONE_BAD, TONE_GOOD, TONE_UNSPECIFIED, TONE_WARNING

# A template may use {engine}, {replica}, {model}, {source}, {count}, {requests} and {answers}.
_EVENTS = {
    pb.EVENT_KIND_ENGINE_JOINED: ("{engine} joined with {model}", TONE_UNSPECIFIED),
    pb.EVENT_KIND_ENGINE_LOST: ("{engine} was lost with {requests} running", TONE_BAD),
    pb.EVENT_KIND_ENGINE_RECONNECTED: ("{engine} reconnected", TONE_GOOD),
    pb.EVENT_KIND_ENGINE_LEFT: ("{engine} left", TONE_UNSPECIFIED),
    pb.EVENT_KIND_ENGINE_TRIPPED: ("{engine} tripped", TONE_BAD),
    pb.EVENT_KIND_ENGINE_UNHEALTHY: ("{engine} is unhealthy", TONE_BAD),
    pb.EVENT_KIND_ENGINE_DRAINED: ("{engine} was drained", TONE_WARNING),
    pb.EVENT_KIND_ENGINE_PAUSED: ("{engine} is paused", TONE_WARNING),
    pb.EVENT_KIND_ENGINE_RELOADED: ("{engine} was reloaded", TONE_UNSPECIFIED),
    pb.EVENT_KIND_ENGINE_READY: ("{engine} is ready again", TONE_GOOD),
    pb.EVENT_KIND_ANSWERS_RESUMED: ("resumed {answers} of {source}", TONE_GOOD),
    pb.EVENT_KIND_POISON: ("a request to {model} was marked as poison", TONE_BAD),
    pb.EVENT_KIND_CONFIG_CHANGED: ("new settings", TONE_UNSPECIFIED),
    pb.EVENT_KIND_CONFIG_REFUSED: ("new settings were not applied", TONE_BAD),
    pb.EVENT_KIND_KEY_CHANGED: ("", TONE_UNSPECIFIED),  # Its cause is a whole sentence.
    pb.EVENT_KIND_REPLICA_STARTED: ("{replica} started", TONE_UNSPECIFIED),
    pb.EVENT_KIND_REPLICA_STOPPED: ("{replica} shut down", TONE_WARNING),
    pb.EVENT_KIND_REPLICA_LOST: ("{replica} stopped answering", TONE_BAD),
    pb.EVENT_KIND_REPLICA_RECONNECTED: ("{replica} answers again", TONE_GOOD),
    pb.EVENT_KIND_REPLICA_STALLED: ("{replica} was stalled for about {count} s", TONE_BAD),
}


def headline(event: pb.FleetEvent) -> str:
    """What happened, without the cause."""
    return _EVENTS[event.kind][0].format(
        engine=event.engine,
        replica=replica_text(event.replica),
        model=event.model or "no model",
        source=event.engine or event.model,
        count=event.count,
        requests=counted(event.count, "request"),
        answers=counted(event.count, "answer"),
    )


def describe_event(event: pb.FleetEvent) -> None:
    """Fill in the event's `description` and `tone`."""
    late = f" (or up to {event.late_seconds:.0f} s earlier)" if event.late_seconds else ""
    event.description = ": ".join(filter(None, (headline(event), event.cause))) + late
    event.tone = _EVENTS[event.kind][1]


def replica_text(address: str) -> str:
    return f"replica {address}" if address else "the router"


def wait_text(wait: pb.Wait) -> str:
    return f"waited {_duration(wait.duration)} for {waits_for(wait.reason)}"


def attempt_text(attempt: pb.AttemptStory) -> str:
    role = "" if attempt.role == "mixed" else f" ({attempt.role})"
    cached = (
        f"{attempt.cached_tokens:,}"
        if attempt.HasField("cached_tokens")
        else f"about {attempt.expected_cached_tokens:,}"
    )
    outcome = f"{attempt.outcome}: {attempt.error}" if attempt.error else attempt.outcome
    sent = f"sent {counted(attempt.deltas, 'delta')} in {_duration(attempt.duration)}"
    return f"{attempt.engine}{role} had {cached} tokens cached, and {sent}; {outcome}"


def _duration(duration: Duration) -> str:
    return seconds_text(duration.ToNanoseconds() / 1e9)
