"""Fleet membership: engines attach, report their state in heartbeats, and leave."""

import logging
from collections.abc import Sequence
from functools import partial
from typing import Protocol

from control_plane.fleet.engine import Engine
from control_plane.fleet.link import Link
from control_plane.fleet.processes import Processes
from control_plane.fleet.registry import Holder, Registry
from control_plane.settings import ControlSettings
from data_plane.contract.failure import Failure
from data_plane.contract.names import MAX_NAME_CHARACTERS, OUTSIDE, check_name, rename_models
from data_plane.wire.steps import PROTOCOL_VERSION
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    CacheChanges,
    Heartbeat,
    OtherAttempt,
)
from tokenplane.v1.error_pb2 import REASON_CANCELLED
from tokenplane.v1.poison_pb2 import PoisonRequest
from tokenplane.v1.profile_pb2 import ROLE_MIXED, ROLE_UNSPECIFIED, Profile, Role

_MAX_RANKS = 1024

log = logging.getLogger("tokenplane.control")


class FleetListener(Protocol):
    """Receives the fleet's events. The registry is up to date at each call."""

    def engine_joined(self, engine: Engine, has_work: bool) -> None:
        """If it `has_work`, `work_reported` follows once a heartbeat has described that work."""

    def work_reported(self, engine: Engine) -> None: ...

    def engine_changed(self, engine: Engine) -> None: ...

    def engine_left(self, engine: Engine) -> None: ...

    def cache_changed(self, engine: Engine, changes: CacheChanges) -> None: ...

    def load_changed(self, engine: Engine) -> None: ...

    def other_attempts_changed(self, engine: Engine, events: Sequence[OtherAttempt]) -> None: ...

    def kv_stranded(self, count: int) -> None: ...

    def poison_reported(self, entries: Sequence[PoisonRequest]) -> None: ...


class Membership:
    """Keeps the settings that it was given, so it may read only those that need a restart."""

    def __init__(
        self,
        registry: Registry,
        processes: Processes,
        settings: ControlSettings,
        listener: FleetListener,
    ) -> None:
        self._registry = registry
        self._settings = settings
        self._listener = listener
        self._processes = processes
        processes.on_announcement.append(self._announce_replica)

    def attach(self, first: AttachRequest, now: float) -> Link:
        """Open a link with an engine's first frame, or raise Failure."""
        if (version := first.hello.protocol_version) != PROTOCOL_VERSION:
            raise Failure.invalid(
                f"the first frame must be a hello with protocol_version {PROTOCOL_VERSION}, "
                f"not {version}"
            )
        profile = self._checked(first.hello.profile)
        link = Link(profile.name, self._settings.heartbeat_timeout, self._processes.announcement)
        engine = Engine(profile, link, now, first.hello)
        engine.set_condition(first.heartbeat.condition)
        link.on_heartbeat = partial(self._apply_heartbeat, engine)
        if first.hello.is_at_work:
            link.on_heartbeat = partial(self._apply_work_report, engine)
        link.on_close = partial(self._remove, engine)
        if holder := self._registry.engines.get(engine.name):
            holder.link.replaced = True
            holder.link.close(Failure(REASON_CANCELLED, "another engine attached under its name"))
        self._registry.add(engine)
        self._listener.engine_joined(engine, first.hello.is_at_work)
        log.info("engine %r attached with %s", engine.name, ", ".join(engine.models) or "no model")
        try:
            self._apply_heartbeat(engine, first.heartbeat)
        except Failure as failure:
            link.close(failure)
            raise
        self._listener.engine_changed(engine)
        return link

    def _announce_replica(self) -> None:
        for engine in self._registry.engines.values():
            engine.link.outbox.control(AttachResponse(card=self._processes.announcement))

    def _remove(self, engine: Engine, why: Failure) -> None:
        self._processes.gone(engine)
        self._registry.remove(engine)
        self._listener.engine_left(engine)
        log.info("engine %r left: %s", engine.name, why.message)

    def _apply_work_report(self, engine: Engine, beat: Heartbeat) -> None:
        engine.link.on_heartbeat = partial(self._apply_heartbeat, engine)
        self._apply_heartbeat(engine, beat)
        self._listener.work_reported(engine)
        self._listener.engine_changed(engine)

    def _apply_heartbeat(self, engine: Engine, beat: Heartbeat) -> None:
        registry, listener = self._registry, self._listener
        if beat.HasField("profile"):
            beat.profile.name = engine.name
            profile = self._checked(beat.profile)
            registry.remove(engine)
            engine.set_profile(profile)
            registry.add(engine)
        if beat.HasField("condition"):
            before = engine.halted
            engine.set_condition(beat.condition)
            if engine.halted != before:
                trouble = f": {beat.condition.trouble!r}" if beat.condition.trouble else ""
                log.info("engine %r is %s%s", engine.name, engine.state, trouble)
        if beat.HasField("load"):
            engine.set_load(beat.load)
            listener.load_changed(engine)
        if beat.HasField("elsewhere"):
            engine.set_elsewhere(beat.elsewhere)
        if beat.HasField("cache"):
            listener.cache_changed(engine, beat.cache)
        if beat.other_attempts:
            listener.other_attempts_changed(engine, beat.other_attempts)
        for key in beat.state_keys:
            owner = beat.state_owners.get(key, "")[:MAX_NAME_CHARACTERS]
            registry.note_state(key[:MAX_NAME_CHARACTERS], Holder(engine.name, owner))
        if beat.HasField("process"):
            self._processes.heard(engine, f"engine {engine.name}", beat.process)
        if beat.poison:
            listener.poison_reported(beat.poison)
        if beat.stranded:
            listener.kv_stranded(beat.stranded)
        if beat.HasField("profile") or beat.HasField("condition") or beat.HasField("elsewhere"):
            listener.engine_changed(engine)

    def _checked(self, profile: Profile) -> Profile:
        for name in (profile.name, *(model.name for model in profile.models)):
            check_name(name)
        if profile.ranks > _MAX_RANKS:
            raise Failure.invalid(f"an engine may have {_MAX_RANKS} ranks, not {profile.ranks}")
        if profile.role not in Role.values():
            raise Failure.invalid(f"unknown role {profile.role}")
        settings = self._settings
        is_mixed = profile.role in (ROLE_UNSPECIFIED, ROLE_MIXED)
        if settings.splitwise and is_mixed and profile.kind != OUTSIDE:
            raise Failure.invalid("this control plane runs with --splitwise; give a --role")
        # A copy, so that the profile does not keep its whole frame in memory.
        checked = Profile()
        checked.CopyFrom(profile)
        checked.role = profile.role or ROLE_MIXED
        rename_models(checked, settings.served_model_name)
        return checked
