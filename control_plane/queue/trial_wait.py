"""The wait of a request that is suspected of crashing engines, for its trial.

`health/trials.py` decides when a suspect may run and how long it may wait. The suspect first waits
here for its turn, and is then placed like any request, except that it avoids engines that run other
suspects. When its time is up, the trial is waived, and any engine will do.
"""

import math

from control_plane.health.trials import Trials
from control_plane.queue.timers import Timers
from control_plane.queue.wait_list import Delay, Dispatcher
from control_plane.queue.waiter import Waiter


class TrialWait(Delay):
    def __init__(self, timers: Timers, trials: Trials, scheduler: Dispatcher) -> None:
        super().__init__("trial", timers)
        self._trials, self._scheduler = trials, scheduler

    def delays(self, waiter: Waiter) -> bool:
        """Take a suspect whose turn has not come. Returns whether it was taken."""
        trials, health, mid_answer = self._trials, waiter.health, waiter.demand.resumes
        delay = trials.take_turn(health, mid_answer)
        left = waiter.waits.since + trials.max_wait(health, mid_answer) - self._timers.now()
        if left <= 0:
            trials.waive(health)
        elif delay:
            self.add(waiter, delay, lambda: self._scheduler.submit(waiter))
            return True
        elif left < math.inf:
            waiter.waits.trial_timer = self._timers.call_later(
                left, lambda: waiter.guard(lambda: self._waive(waiter))
            )
        return False

    def _waive(self, waiter: Waiter) -> None:
        self._scheduler.withdraw(waiter)
        self._trials.waive(waiter.health)
        self._scheduler.submit(waiter)
