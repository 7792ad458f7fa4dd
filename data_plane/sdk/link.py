"""The engine's end of its link to one control plane replica.

The link receives starts, cancellations and commands, runs each attempt in a task, and sends the
output back. It owns its attempts, reservations and held KV, and releases them all when it ends.
"""

import asyncio
import logging
from functools import partial

from data_plane.contract.failure import Failure
from data_plane.contract.other_attempts import GATHER_SECONDS
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.commands import Commands
from data_plane.sdk.engine import Engine
from data_plane.sdk.heartbeats import HeartbeatSender
from data_plane.sdk.relaxing import generate_or_relax
from data_plane.sdk.state import EngineState
from data_plane.sdk.workload import LinkWork, Workload
from data_plane.wire.outbox import Assembler
from data_plane.wire.pipe import Pipe
from data_plane.wire.steps import StepOutbox
from data_plane.wire.stream import Stream, exchange
from data_plane.wire.version import check_wire_version
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    CommandResult,
    Reserve,
    Start,
)
from tokenplane.v1.profile_pb2 import ROLE_DECODE
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND
from tokenplane.v1.step_pb2 import End

# Time for a trial's confirmation to leave the process before the request can crash it.
_CONFIRMATION_SECONDS = 0.025
# Time for another replica to learn of an attempt, and to preempt its own background work.
_PREEMPTION_SECONDS = 0.25
_NO_RANK = -1

log = logging.getLogger("tokenplane.engine")


class ControlPlaneLink(LinkWork):
    def __init__(
        self,
        engine: Engine,
        state: EngineState,
        workload: Workload,
        commands: Commands,
        address: str,
        outbox: StepOutbox,
    ) -> None:
        self.outbox = outbox
        super().__init__(
            HeartbeatSender(self.outbox, lambda: workload.elsewhere(self, state.current.ranks))
        )
        self._engine, self._state = engine, state
        self._workload, self._commands = workload, commands
        self._address = address
        self.welcomed = False
        # Tickets for reserved decode legs that arrived before the leg's start.
        self._early_tickets: dict[int, bytes] = {}
        # Maps each running attempt's id to its id in `History`.
        self._history_ids: dict[int, int] = {}
        self._fragments = Assembler()
        self._loop = asyncio.get_running_loop()

    async def run(self, stream: Stream | Pipe) -> None:
        self._workload.links.append(self)
        first = self._state.add_link(self.heartbeats)
        first.hello.is_sidecar = self._engine.external_weights
        # A sidecar in the router's process cannot know whether its engine served before a restart.
        if self._state.has_attached or not isinstance(stream, Pipe):
            first.hello.has_attached = self._state.has_attached
        self.outbox.control(first)
        try:
            if isinstance(stream, Pipe):
                await stream.exchange(self._receive_message)
            else:
                await exchange(stream, self.outbox, self._receive)
        finally:
            for id in [*self.running, *self.reservations, *self.holds]:
                self._cancel(id)
            self._workload.links.remove(self)
            self._state.senders.remove(self.heartbeats)
            self.heartbeats.stop()
            self._state.presence.replica_lost(self)

    def close(self, why: Failure) -> None:
        """Fail the running attempts with `why`, and close the link once that is written."""
        for id in [*self.running, *self.reservations]:
            self._cancel(id)
            self.outbox.end(id, why.end())
        self.outbox.close()

    def _receive(self, data: bytes) -> None:
        frame = AttachResponse.FromString(data)
        # Fast path: most frames hold only starts, and reading an empty field is not free.
        fields = frame.ListFields()
        if len(fields) == 1 and fields[0][0].name == "starts":
            for start in fields[0][1][:]:
                self._start(start)
        else:
            self._handle(frame)

    def _receive_message(self, message: AttachResponse | Start) -> None:
        if isinstance(message, Start):
            self._start(message)
        else:
            self._handle(message)

    def _handle(self, frame: AttachResponse) -> None:
        if frame.HasField("welcome"):
            check_wire_version("the control plane", frame.welcome.wire_version)
            self.welcomed = self._state.has_attached = True
            self._state.history.catch_up(self.heartbeats)
            self.heartbeats.start(frame.welcome.heartbeat_interval.ToNanoseconds() / 1e9)
            log.info("%r attached to %s", self._state.current.name, self._address)
        if frame.HasField("card"):
            self._state.presence.replica_connected(self, frame.card)
        # Handle cancellations first: starts in the same frame may need the slots they free.
        cancelled = set(frame.cancels)
        for id in cancelled:
            self._cancel(id)
            self._fragments.discard(id)
            self.outbox.drop(id)
        for reserve in frame.reserves:
            if reserve.id not in cancelled:
                self._reserve(reserve)
        for start in frame.starts:
            if start.id not in cancelled:
                self._start(start)
        for ids, paused in ((frame.pauses, True), (frame.unpauses, False)):
            for id in ids:
                if id in self.running:
                    self.running[id][0]._set_paused(paused)
        for ticket in frame.tickets:
            if ticket.id in self.running:
                self.running[ticket.id][0]._set_ticket(ticket.ticket)
            elif ticket.id in self.reservations:
                self._early_tickets[ticket.id] = ticket.ticket
        for release in frame.releases:
            self._release(release.id, release.picked_up)
        if frame.poison:
            self._state.merge_poison(frame.poison)
        for command in frame.commands:
            self._commands.spawn(self._execute(command))
        if frame.HasField("fragment") and (whole := self._fragments.add(frame.fragment)):
            frame, size = AttachResponse.FromString(whole), len(whole)
            del whole
            self._handle(frame)
            for start in frame.starts:
                if start.id in self.running:
                    self.running[start.id][0]._size = size

    # Attempts

    def _reserve(self, reserve: Reserve) -> None:
        if refusal := self._refusal(reserve.is_background):
            self._refuse(reserve.id, refusal)
            return
        if reserve.is_background:
            self.background[reserve.id] = _NO_RANK, 0
        expiry = reserve.expiry.ToNanoseconds() / 1e9
        self.reservations[reserve.id] = self._loop.call_later(expiry, self._cancel, reserve.id)
        self.outbox.reserved(reserve.id)
        self._workload.changed(self)

    def _start(self, start: Start) -> None:
        id, is_background = start.id, start.request.priority == PRIORITY_BACKGROUND
        ticket = self._early_tickets.pop(id, None)
        if reservation := self.reservations.pop(id, None):
            reservation.cancel()
        elif refusal := self._refusal(is_background):
            self._refuse(id, refusal)
            return
        if start.weights_version != self._state.weights_version(start.model):
            self._refuse(id, "now has different weights")
            return
        attempt = Attempt(start, self.outbox)
        if start.trial_seconds and not self._workload.begin_trial(self, attempt):
            self._refuse(id, "is running another replica's poison trial")
            return
        if ticket is not None:
            attempt._set_ticket(ticket)
        self.running[id] = (attempt, self._workload.spawn(self._generate(attempt)))
        self.attempts_on[start.rank] += 1
        self.tokens_on[start.rank] += start.active_tokens
        if not self._state.current.abilities.reports_cache and (hashes := start.prefix_hashes[:]):
            self._state.record_prompt(hashes, start.rank, known_to=self.heartbeats)
        history = self._state.history
        if is_background:
            self.background[id] = start.rank, start.active_tokens
        elif start.leg.role != ROLE_DECODE and (number := history.began(start, self.heartbeats)):
            self._history_ids[id] = number
            if attempt.request.stream or not self._state.current.abilities.silent_when_plain:
                attempt._on_first_token = partial(history.first_token, number, self.heartbeats)
        self._workload.changed(self)

    def _refusal(self, is_background: bool) -> str:
        """Return why no new attempt may start, or "" if one may."""
        if self._state.condition.ByteSize():
            return "takes no new work"
        capacity, workload = self._state.current.capacity, self._workload
        is_full = 0 < capacity <= workload.slots_taken
        return (
            "is full" if is_full and not workload.will_yield(self, is_background, capacity) else ""
        )

    async def _wait_for_preemption(self) -> None:
        """Delay an attempt above the capacity, until another replica has freed a slot for it."""
        state, workload = self._state, self._workload
        if any(x.background for x in workload.links if x is not self) and state.current.capacity:
            for link in workload.links:
                link.heartbeats.beat_soon(GATHER_SECONDS)
            try:
                async with asyncio.timeout(_PREEMPTION_SECONDS):
                    await workload.until(lambda: workload.slots_taken <= state.current.capacity)
            except TimeoutError:
                raise Failure(error.REASON_BUSY, f"engine {state.current.name!r} is full") from None

    def _refuse(self, id: int, why: str) -> None:
        self.background.pop(id, None)
        self.heartbeats.beat()  # The replica must learn the cause before it routes again.
        name = self._state.current.name
        self.outbox.end(id, Failure(error.REASON_BUSY, f"engine {name!r} {why}").end())
        self._workload.changed(self)

    async def _generate(self, attempt: Attempt) -> None:
        id, ending = attempt.start.id, attempt.ending
        try:
            if len(self._workload.links) > 1:
                await self._wait_for_preemption()
            if attempt.start.trial_seconds:
                self.outbox.reserved(id)
                await asyncio.sleep(_CONFIRMATION_SECONDS)
            await generate_or_relax(self._engine, attempt)
            if attempt._needs_finish():
                attempt.finish()
        except Failure as failure:
            ending = failure.end()
        except (Exception, asyncio.CancelledError) as problem:
            if id in self.running:  # Otherwise the link itself cancelled the attempt.
                log.exception("the engine failed request %r", attempt.request.request_id)
                ending = _crash(problem).end()
        self._finish(attempt, ending)

    def _finish(self, attempt: Attempt, ending: End) -> None:
        id = attempt.start.id
        if attempt._hold is not None:
            ticket, expiry = attempt._hold
            self.holds[id] = (ticket, self._loop.call_later(expiry, self._release, id, False))
        if ending is not attempt.ending:
            ending.retries, ending.unsent = attempt.ending.retries, attempt.ending.unsent
            if attempt.ending.HasField("survived_seconds"):
                ending.survived_seconds = attempt.ending.survived_seconds
        wanted = self._forget(id) is not None
        if wanted:
            self.outbox.end(id, ending)
        if attempt._hold is not None and (not wanted or ending.error.code):
            self._release(id, False)

    def _forget(self, id: int) -> asyncio.Task[None] | None:
        if id not in self.running:
            return None
        attempt, task = self.running.pop(id)
        self.background.pop(id, None)
        if self.trial is not None and self.trial[0] is attempt:
            self.trial = None
        if number := self._history_ids.pop(id, None):
            attempt._on_first_token = None
            tokens = attempt.ending.usage.completion_tokens
            self._state.history.ended(number, attempt.computed_prompt, tokens, self.heartbeats)
        self.attempts_on[attempt.start.rank] -= 1
        self.tokens_on[attempt.start.rank] -= attempt.start.active_tokens
        self._workload.changed(self)
        return task

    def _cancel(self, id: int) -> None:
        if task := self._forget(id):
            task.cancel()
        if reservation := self.reservations.pop(id, None):
            reservation.cancel()
            self._early_tickets.pop(id, None)
            self.background.pop(id, None)
            self._workload.changed(self)
        self._release(id, False)

    # Held KV

    def _release(self, id: int, picked_up: bool) -> None:
        if id in self.holds:
            ticket, expiry = self.holds.pop(id)
            expiry.cancel()
            self._workload.spawn(self._free(ticket, picked_up))

    async def _free(self, ticket: bytes, picked_up: bool) -> None:
        try:
            freed = await self._engine.release(ticket, picked_up)
        except Exception:
            log.exception("the engine failed to release KV")
            freed = False
        if not freed and (
            links := [self] if self in self._workload.links else self._workload.links
        ):
            links[0].heartbeats.pending.stranded += 1
            links[0].heartbeats.beat_soon()

    # Commands

    async def _execute(self, command: Command) -> None:
        result = CommandResult(id=command.id)
        try:
            await self._commands.execute(command)
        except Failure as failure:
            result.error.CopyFrom(failure.status())
        except Exception as problem:
            log.exception("the engine failed a command")
            result.error.CopyFrom(_crash(problem).status())
        # A result that says the engine is idle must not overtake its last attempt's end.
        self.outbox.after_steps(AttachRequest(results=[result]))


def _crash(problem: BaseException) -> Failure:
    return Failure(error.REASON_ENGINE_FAILED, f"the engine raised {problem!r}")
