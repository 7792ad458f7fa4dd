"""How much of the fleet this replica's background work uses."""

from collections import Counter

from control_plane.fleet.engine import Engine
from control_plane.plane import ControlPlane
from tokenplane.v1.overview_pb2 import BackgroundStatus


def background_status(plane: ControlPlane) -> BackgroundStatus:
    status, attempts = BackgroundStatus(preemptions=plane.totals.preemptions), Counter[Engine]()
    for job in plane.jobs:
        if job.facts.is_background:
            status.running += job.running is not None
            status.waiting += job.running is None
            attempts.update(x.engine for x in (job.running.legs if job.running else ()) if x.open)
    if attempts:
        slots = sum(
            max(plane.routing.spare.slots(each), each.leases + each.attempts_elsewhere, 1)
            for each in plane.registry.engines.values()
            if attempts[each] or not each.halted
        )
        status.share = attempts.total() / max(slots, attempts.total())
    return status
