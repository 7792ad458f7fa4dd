"""Estimates the concurrency that saturates an engine that does not report its capacity.

vLLM accepts any number of requests and queues them in arrival order. The router can neither reorder
nor reject requests in that queue. So once the engine's gauges show a persistent queue, the router
is given a limit slightly above the number of running requests. The limit tracks that number,
doubles whenever the queue is empty, and is removed once it is far above the demand.
"""

from tokenplane.v1.profile_pb2 import Load

#: How often the gauges are read while there may be a queue.
POLL_SECONDS = 0.25
_PERSISTENT_QUEUE_SECONDS = 0.5
_SLACK_DIVISOR, _MIN_SLACK = 4, 2


class Saturation:
    def __init__(self) -> None:
        #: 0 means unlimited.
        self.limit = 0
        self._running = 0
        self._queued_since: float | None = None

    def may_have_changed(self, attempts: int) -> bool:
        is_watched = self.limit or self._queued_since is not None
        return bool(is_watched) or attempts > _with_slack(self._running)

    def note(self, load: Load, attempts: int, now: float) -> None:
        self._running = load.running
        # Ignore gauges that miss most of our attempts: they are stale or from another engine.
        if load.waiting and load.running < attempts <= 2 * (load.running + load.waiting):
            if self._queued_since is None:
                self._queued_since = now
            if self.limit or now - self._queued_since >= _PERSISTENT_QUEUE_SECONDS:
                self.limit = _with_slack(load.running)
        else:
            self._queued_since = None
            self.limit = 2 * self.limit if self.limit <= 2 * attempts else 0


def _with_slack(running: int) -> int:
    return running + max(running // _SLACK_DIVISOR, _MIN_SLACK)
