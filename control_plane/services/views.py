"""Converts the control plane's state into AdminService messages."""

from datetime import timedelta

from control_plane.fleet.engine import Engine
from control_plane.jobs.job import Job
from control_plane.observe.background import background_status
from control_plane.plane import ControlPlane
from tokenplane.v1.admin_pb2 import EngineStatus, RequestStatus, Totals
from tokenplane.v1.request_pb2 import Priority


def engine_statuses(plane: ControlPlane, model: str) -> list[EngineStatus]:
    engines = list(plane.registry.engines.values())
    if model:
        engines = pool.engines if (pool := plane.registry.find(model)) else []
    return [engine_status(plane, engine) for engine in sorted(engines, key=lambda each: each.name)]


def engine_status(plane: ControlPlane, engine: Engine) -> EngineStatus:
    status = EngineStatus(
        profile=engine.profile,
        condition=engine.condition,
        state=engine.state,
        leases=engine.leases,
        active_tokens=engine.active_tokens,
        elsewhere=engine.elsewhere,
        load=engine.load,
        cached_blocks=plane.routing.cached_blocks(engine),
        prefill_speed=plane.routing.prefill_speed(engine),
        without_partner=plane.routing.lacks_partner(engine),
    )
    status.age.FromTimedelta(_since(plane, engine.attached_at))
    for rank in plane.routing.targets_of(engine) if engine.ranks > 1 else ():
        status.ranks.add(
            leases=rank.leases + plane.routing.spare.attempts_on(rank),
            active_tokens=rank.leased_tokens,
            cached_blocks=len(rank.cache),
        )
    return status


def request_status(plane: ControlPlane, job: Job) -> RequestStatus:
    attempts = job.running.legs if job.running else ()
    status = RequestStatus(
        request_id=job.request.request_id,
        model=job.model or job.asked_model[:200],
        caller=job.caller.name,
        team=job.caller.team,
        replica=plane.processes.announcement.address,
        waits_for=job.waits.reason,
        engines=[attempt.engine.name for attempt in attempts if attempt.open],
        tries=job.tries,
        deltas=job.deltas,
        priority=Priority.ValueType(job.facts.tenant[0]) if job.model else job.request.priority,
    )
    status.age.FromTimedelta(_since(plane, job.arrived_at))
    return status


def totals(plane: ControlPlane) -> Totals:
    counts, waiting = plane.totals, len(plane.waiting())
    message = Totals(
        waiting=waiting,
        running=len(plane.jobs) - waiting,
        requests=counts.requests,
        failures=counts.failures,
        output_tokens=counts.output_tokens,
        first_tokens=counts.first_tokens,
        background=background_status(plane),
    )
    message.first_token_time.FromTimedelta(timedelta(seconds=counts.first_token_seconds))
    message.uptime.FromTimedelta(_since(plane, plane.started_at))
    return message


def _since(plane: ControlPlane, start: float) -> timedelta:
    return timedelta(seconds=plane.clock.now() - start)
