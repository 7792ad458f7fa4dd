"""How many requests keep an engine fully at work, for one that does not say its capacity.

vLLM takes any number of requests, and queues them in order of arrival. There the router can neither
order nor refuse them. So once the engine's gauges show a queue that stands, the router is told to
send only a few more than are running. The limit follows that number, doubles whenever the queue is
empty, and goes once it is far from being reached.
"""

from tokenplane.v1.profile_pb2 import Load

#: How often the gauges are read while there may be a queue.
LOOK_SECONDS = 0.25
_STANDING_SECONDS = 0.5
_SLACK_SHARE, _LEAST_SLACK = 4, 2


class Saturation:
    def __init__(self) -> None:
        #: 0 is none.
        self.limit = 0
        self._running = 0
        self._queued_since: float | None = None

    def may_have_changed(self, attempts: int) -> bool:
        is_watched = self.limit or self._queued_since is not None
        return bool(is_watched) or attempts > _with_slack(self._running)

    def note(self, load: Load, attempts: int, now: float) -> None:
        self._running = load.running
        # Gauges that miss most of the attempts are stale, or not of this engine.
        if load.waiting and load.running < attempts <= 2 * (load.running + load.waiting):
            if self._queued_since is None:
                self._queued_since = now
            if self.limit or now - self._queued_since >= _STANDING_SECONDS:
                self.limit = _with_slack(load.running)
        else:
            self._queued_since = None
            self.limit = 2 * self.limit if self.limit <= 2 * attempts else 0


def _with_slack(running: int) -> int:
    return running + max(running // _SLACK_SHARE, _LEAST_SLACK)
