"""The wait for a model that has no engine yet, as after a restart or a scale to zero."""

from collections.abc import Callable

from control_plane.queue.timers import Timers
from control_plane.queue.wait_list import WaitList
from control_plane.queue.waiter import Waiter
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.history_pb2 import WAIT_REASON_NO_ENGINE


class ModelWait(WaitList):
    def __init__(self, timers: Timers) -> None:
        super().__init__("model", timers)
        self._look_ups: dict[Waiter, Callable[[], None]] = {}

    def add(self, waiter: Waiter, model: str, seconds: float, look_up: Callable[[], None]) -> None:
        """`look_up` runs whenever the models may have changed. On success it withdraws `waiter`."""
        why = f"no engine of {model[:200]!r} is up: none came within {seconds:g} s"
        self._look_ups[waiter] = look_up
        self._set_deadline(waiter, seconds, lambda: waiter.refuse(Failure(REASON_UNAVAILABLE, why)))
        waiter.waits.report(WAIT_REASON_NO_ENGINE, self._timers.now())
        waiter.wait_began()

    def remove(self, waiter: Waiter, has_started: bool = False) -> None:
        super().remove(waiter)
        del self._look_ups[waiter]

    def models_changed(self) -> None:
        for waiter, look_up in list(self._look_ups.items()):
            if waiter in self.waiters:
                waiter.guard(look_up)
