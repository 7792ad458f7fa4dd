"""The control plane's end of one engine's link: frames in, frames out, and no I/O."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING

from google.protobuf.message import DecodeError

from control_plane.engine import Engine
from data_plane.transport.failure import Failure
from data_plane.transport.names import LONGEST_NAME, check_name, rename_models
from data_plane.transport.orders import OrderOutbox
from data_plane.transport.outbox import Assembler
from data_plane.transport.steps import PROTOCOL_VERSION, deliver
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    Heartbeat,
    Hello,
    Release,
    Ticket,
    Welcome,
)
from tokenplane.v1.profile_pb2 import ROLE_MIXED, ROLE_UNSPECIFIED, Profile, Role

if TYPE_CHECKING:
    from control_plane.attempt import Attempt
    from control_plane.plane import ControlPlane

_BEATS_PER_TIMEOUT = 4
_MOST_RANKS = 1024

log = logging.getLogger("tokenplane.control")


class Link:
    """Everything that an engine is given belongs to its link, and ends with it.

    Attempt ids are looked up in this link alone, so an engine cannot write into another's
    requests, and the late frames of an old attempt find no one.
    """

    def __init__(self, plane: ControlPlane, hello: Hello) -> None:
        """Attach an engine, or raise Failure."""
        if hello.protocol_version != PROTOCOL_VERSION:
            raise Failure.invalid(
                f"the first frame must be a hello with protocol_version {PROTOCOL_VERSION}, "
                f"not {hello.protocol_version}"
            )
        self._plane = plane
        self.outbox = OrderOutbox(AttachResponse)
        self.attempts: dict[int, Attempt] = {}
        self.engine = Engine(self._checked(hello.profile), self, plane.clock.now())
        #: Why the link ended. Its outbox closes at the same time.
        self.ending: Failure | None = None
        self.replaced = False
        self._ids = itertools.count(1)
        self._commands: dict[int, Callable[[Failure | None], object]] = {}
        self._fragments = Assembler()
        self._silence = 0.0
        self._timeout = plane.settings.heartbeat_timeout
        welcome = Welcome()
        welcome.heartbeat_interval.FromNanoseconds(int(self._timeout / _BEATS_PER_TIMEOUT * 1e9))
        self.outbox.control(AttachResponse(welcome=welcome))

    # Down

    def open(self, attempt: Attempt) -> int:
        id = next(self._ids)
        self.attempts[id] = attempt
        return id

    def cancel(self, id: int) -> None:
        self._fragments.discard(id)
        self.outbox.cancel(id)

    def release(self, id: int, picked_up: bool) -> None:
        self.outbox.control(AttachResponse(releases=[Release(id=id, picked_up=picked_up)]))

    def pass_ticket(self, id: int, ticket: bytes) -> None:
        self.outbox.control(AttachResponse(tickets=[Ticket(id=id, ticket=ticket)]))

    def command(self, command: Command, done: Callable[[Failure | None], object]) -> None:
        if self.ending:
            done(self.ending)
            return
        frame = AttachResponse(commands=[command])
        frame.commands[0].id = id = next(self._ids)
        self._commands[id] = done
        self.outbox.control(frame)

    # Up

    def receive(self, data: bytes) -> None:
        """Take a frame. A malformed one ends this link."""
        try:
            self.handle(AttachRequest.FromString(data))
        except DecodeError as problem:
            self.close(Failure.invalid(f"malformed frame: {problem}"))
        except Failure as failure:
            self.close(failure)

    def handle(self, frame: AttachRequest) -> None:
        if self.ending:
            return
        self._silence = 0.0
        if frame.HasField("heartbeat"):
            self._heartbeat(frame.heartbeat)
        for result in frame.results:
            if done := self._commands.pop(result.id, None):
                done(Failure.from_status(result.error) if result.error.code else None)
        if frame.HasField("step"):
            deliver(frame.step, self.attempts, lambda id: self.attempts[id].reserved())
        if frame.HasField("fragment") and frame.fragment.id in self.attempts:
            whole = self._fragments.add(frame.fragment)
            if whole is not None:
                self.handle(AttachRequest(step=AttachRequest.FromString(whole).step))

    def _heartbeat(self, beat: Heartbeat) -> None:
        plane, engine = self._plane, self.engine
        if beat.HasField("profile"):
            beat.profile.name = engine.name
            profile = self._checked(beat.profile)
            plane.registry.remove(engine)
            engine.set_profile(profile)
            plane.registry.add(engine)
        if beat.HasField("condition"):
            before = engine.halted
            engine.set_condition(beat.condition)
            if engine.halted != before:
                trouble = f": {beat.condition.trouble!r}" if beat.condition.trouble else ""
                log.info("engine %r is %s%s", engine.name, engine.state, trouble)
        if beat.HasField("load"):
            engine.load.CopyFrom(beat.load)
        if beat.HasField("elsewhere"):
            engine.set_elsewhere(beat.elsewhere)
        if beat.HasField("cache"):
            plane.scheduler.cache_changed(engine, beat.cache)
        for key in beat.state_keys:
            plane.registry.note_state(key[:LONGEST_NAME], engine)
        plane.totals.stranded += beat.stranded
        if beat.HasField("profile") or beat.HasField("condition") or beat.HasField("elsewhere"):
            plane.engine_changed(engine)

    def _checked(self, profile: Profile) -> Profile:
        for name in (profile.name, *(model.name for model in profile.models)):
            check_name(name)
        if profile.ranks > _MOST_RANKS:
            raise Failure.invalid(f"an engine may have {_MOST_RANKS} ranks, not {profile.ranks}")
        if profile.role not in Role.values():
            raise Failure.invalid(f"unknown role {profile.role}")
        settings = self._plane.settings
        if settings.splitwise and profile.role in (ROLE_UNSPECIFIED, ROLE_MIXED):
            raise Failure.invalid("this control plane runs with --splitwise; give a --role")
        # A copy, so that the profile does not keep its whole frame in memory.
        checked = Profile()
        checked.CopyFrom(profile)
        checked.role = profile.role or ROLE_MIXED
        rename_models(checked, settings.served_model_name)
        return checked

    # The end

    def check(self, elapsed: float) -> None:
        """Silence is counted in sweeps, so a control plane that was frozen blames no engine."""
        self._silence += elapsed
        if self._silence > self._timeout:
            self.close(Failure(error.REASON_TIMEOUT, f"no heartbeat for {self._timeout:g} s"))

    def close(self, why: Failure) -> None:
        if self.ending:
            return
        self.ending = why
        self.outbox.close()
        self._plane.engine_left(self.engine)
        log.info("engine %r left: %s", self.engine.name, why.message)
        lost = Failure(
            error.REASON_ENGINE_LOST, f"engine {self.engine.name!r} was lost: {why.message}"
        )
        for attempt in list(self.attempts.values()):
            attempt.job.guard(attempt.fail, lost)
        commands, self._commands = self._commands, {}
        for done in commands.values():
            done(lost)
