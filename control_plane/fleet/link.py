"""The control plane's end of a link, the gRPC stream to one engine.

It decodes incoming frames and queues outgoing ones. `services/engines.py` does the I/O.
"""

import itertools
from collections.abc import Callable
from typing import Protocol

from google.protobuf.message import DecodeError

from data_plane.contract.failure import Failure
from data_plane.wire.outbox import Assembler
from data_plane.wire.request_outbox import RequestOutbox
from data_plane.wire.steps import AttemptSink, deliver
from data_plane.wire.version import WIRE_VERSION
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    Heartbeat,
    Release,
    Ticket,
    Welcome,
)
from tokenplane.v1.process_pb2 import ReplicaCard
from tokenplane.v1.step_pb2 import Event

_BEATS_PER_TIMEOUT = 4


class LinkedAttempt(AttemptSink, Protocol):
    def lost(self, failure: Failure) -> None:
        """The link has ended."""


class Link:
    """Owns the attempts and commands that were sent to an engine. They all end with the link.

    Attempt ids are looked up in this link alone, so an engine cannot write into another's
    requests, and late frames for an old attempt are dropped.
    """

    def __init__(self, engine_name: str, heartbeat_timeout: float, card: ReplicaCard) -> None:
        self.outbox = RequestOutbox(AttachResponse)
        self.attempts: dict[int, LinkedAttempt] = {}
        #: Why the link ended. Its outbox closes at the same time.
        self.ending: Failure | None = None
        #: Whether it ended because another engine attached under the same name.
        self.replaced = False
        #: May raise Failure, which ends the link.
        self.on_heartbeat: Callable[[Heartbeat], None] = lambda beat: None
        #: Called before the attempts are failed.
        self.on_close: Callable[[Failure], None] = lambda why: None
        self._engine_name = engine_name
        self._ids = itertools.count(1)
        self._commands: dict[int, Callable[[Failure | None], object]] = {}
        self._fragments = Assembler()
        self._silence = 0.0
        self._timeout = heartbeat_timeout
        welcome = Welcome(wire_version=WIRE_VERSION)
        welcome.heartbeat_interval.FromNanoseconds(int(self._timeout / _BEATS_PER_TIMEOUT * 1e9))
        self.outbox.control(AttachResponse(welcome=welcome, card=card))

    # To the engine

    def open(self, attempt: LinkedAttempt) -> int:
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

    # From the engine

    def receive(self, frame: bytes | AttachRequest) -> None:
        """Handle a frame. A malformed one ends this link."""
        try:
            self.handle(AttachRequest.FromString(frame) if isinstance(frame, bytes) else frame)
        except DecodeError as problem:
            self.close(Failure.invalid(f"malformed frame: {problem}"))
        except Failure as failure:
            self.close(failure)

    def handle(self, frame: AttachRequest) -> None:
        if self.ending:
            return
        self._silence = 0.0
        if frame.HasField("heartbeat"):
            self.on_heartbeat(frame.heartbeat)
        for result in frame.results:
            if done := self._commands.pop(result.id, None):
                done(Failure.from_status(result.error) if result.error.code else None)
        if frame.HasField("step"):
            deliver(frame.step, self.attempts, reserved=self._reserved, counted=self._counted)
        if frame.HasField("fragment") and frame.fragment.id in self.attempts:
            whole = self._fragments.add(frame.fragment)
            if whole is not None:
                self.handle(AttachRequest(step=AttachRequest.FromString(whole).step))

    def _reserved(self, event: Event) -> None:
        self.attempts[event.id].reserved()

    def _counted(self, event: Event) -> None:
        self.attempts[event.id].counted(event.counted.prompt_tokens)

    # The end

    def check(self, elapsed: float) -> None:
        """Enforce the heartbeat timeout.

        Silence is counted in sweeps, so a control plane that was frozen blames no engine.
        """
        self._silence += elapsed
        if self._silence > self._timeout:
            self.close(Failure(error.REASON_TIMEOUT, f"no heartbeat for {self._timeout:g} s"))

    def close(self, why: Failure) -> None:
        if self.ending:
            return
        self.ending = why
        self.outbox.close()
        self.on_close(why)
        lost = Failure(
            error.REASON_ENGINE_LOST, f"engine {self._engine_name!r} was lost: {why.message}"
        )
        for attempt in list(self.attempts.values()):
            attempt.lost(lost)
        commands, self._commands = self._commands, {}
        for done in commands.values():
            done(lost)
