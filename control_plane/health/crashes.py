"""Decides whether a failed attempt is evidence that its request crashed the engine."""

from control_plane.health.events import WatchedAttempt
from control_plane.settings import ControlSettings
from tokenplane.v1.error_pb2 import REASON_TIMEOUT


def is_crash(attempt: WatchedAttempt, settings: ControlSettings, now: float) -> bool:
    """Whether the engine has gone down, and was still up when it received the request."""
    engine = attempt.engine
    link_ending = engine.link.ending
    if not (attempt.was_delivered and settings.poison_time) or engine.link.replaced:
        return False
    if link_ending is None and engine.condition.frozen:
        return False  # The server may merely be unresponsive while it computes.
    if engine.health.stalled or (link_ending is not None and link_ending.reason == REASON_TIMEOUT):
        # A hang is noticed late. An attempt that began shortly before that did not cause it.
        return now - attempt.began_at >= min(settings.heartbeat_timeout, settings.stall_timeout) / 2
    is_down = link_ending is not None or bool(engine.condition.trouble)
    return is_down and not (attempt.ending is not None and attempt.ending.unsent)
