"""The engine's end of one link. Its attempts, reservations and held KV end with it."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from data_plane.sdk.attempt import Attempt
from data_plane.sdk.news import Heart
from data_plane.transport.failure import Failure
from data_plane.transport.outbox import Assembler
from data_plane.transport.steps import StepOutbox
from data_plane.transport.stream import Stream
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Command,
    CommandResult,
    Elsewhere,
    Reserve,
    Start,
)
from tokenplane.v1.step_pb2 import End

if TYPE_CHECKING:
    from data_plane.sdk.host import EngineHost

log = logging.getLogger("tokenplane.engine")


class Uplink:
    def __init__(self, host: EngineHost, address: str) -> None:
        self._host = host
        self._address = address
        self.outbox = StepOutbox(AttachRequest)
        self.heart = Heart(self.outbox, self._elsewhere)
        self.welcomed = False
        self.running: dict[int, tuple[Attempt, asyncio.Task[None]]] = {}
        self.reservations: dict[int, asyncio.TimerHandle] = {}
        self.holds: dict[int, tuple[bytes, asyncio.TimerHandle]] = {}
        #: The attempts and the active tokens on each rank. An engine without ranks has only 0.
        self.attempts_on: Counter[int] = Counter()
        self.tokens_on: Counter[int] = Counter()
        #: The tickets that have overtaken the starts of their decode legs, which were reserved.
        self._early_tickets: dict[int, bytes] = {}
        #: The running attempts that may have no output yet.
        self._fresh: dict[int, Attempt] = {}
        self._fragments = Assembler()
        self._loop = asyncio.get_running_loop()

    async def run(self, stream: Stream) -> None:
        host = self._host
        host.links.append(self)
        self.outbox.control(host.news.introduce(self.heart))
        try:
            await self.outbox.exchange(stream, self._receive)
        finally:
            for id in [*self.running, *self.reservations, *self.holds]:
                self._cancel(id)
            host.links.remove(self)
            host.news.hearts.remove(self.heart)
            self.heart.stop()

    def close(self, why: Failure) -> None:
        """Hand the running attempts back, and end the link when that has been written."""
        for id in [*self.running, *self.reservations]:
            self._cancel(id)
            self.outbox.end(id, why.end())
        self.outbox.close()

    def _receive(self, data: bytes) -> None:
        frame = AttachResponse.FromString(data)
        if frame.HasField("welcome"):
            self.welcomed = self._host.has_attached = True
            self.heart.start(frame.welcome.heartbeat_interval.ToNanoseconds() / 1e9)
            log.info("%r attached to %s", self._host.news.current.name, self._address)
        # Cancels go first, since the starts beside them may count on the slots that they free.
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
        for command in frame.commands:
            self._host.spawn_order(self._obey(command))
        if frame.HasField("fragment") and (whole := self._fragments.add(frame.fragment)):
            self._receive(whole)

    # Attempts

    def _reserve(self, reserve: Reserve) -> None:
        if refusal := self._host.refusal():
            self._refuse(reserve.id, refusal)
            return
        expiry = reserve.expiry.ToNanoseconds() / 1e9
        self.reservations[reserve.id] = self._loop.call_later(expiry, self._cancel, reserve.id)
        self.outbox.reserved(reserve.id)
        self._host.work_changed(self)

    def _start(self, start: Start) -> None:
        host, id = self._host, start.id
        ticket = self._early_tickets.pop(id, None)
        if reservation := self.reservations.pop(id, None):
            reservation.cancel()
        elif refusal := host.refusal():
            self._refuse(id, refusal)
            return
        if start.weights_version != host.news.current.weights_version:
            self._refuse(id, "has other weights now")
            return
        attempt = Attempt(start, self.outbox)
        if ticket is not None:
            attempt._set_ticket(ticket)
        self.running[id] = (attempt, host.spawn(self._generate(attempt)))
        self._fresh[id] = attempt
        self.attempts_on[start.rank] += 1
        self.tokens_on[start.rank] += start.active_tokens
        if not host.news.current.abilities.reports_cache and (hashes := start.prefix_hashes[:]):
            host.news.sent(hashes, start.rank, known_to=self.heart)
        host.work_changed(self)

    def _refuse(self, id: int, why: str) -> None:
        self.heart.beat()  # So that the replica knows the cause before it chooses again.
        name = self._host.news.current.name
        self.outbox.end(id, Failure(error.REASON_BUSY, f"engine {name!r} {why}").end())
        self._host.work_changed(self)

    async def _generate(self, attempt: Attempt) -> None:
        id, ending = attempt.start.id, attempt.ending
        try:
            await self._host.engine.generate(attempt)
            if attempt._left_open():
                attempt.finish()
        except Failure as failure:
            ending = failure.end()
        except (Exception, asyncio.CancelledError) as problem:
            if id in self.running:  # Otherwise it is our own cancellation.
                log.exception("the engine failed request %r", attempt.request.request_id)
                ending = _crash(problem).end()
        self._finish(attempt, ending)

    def _finish(self, attempt: Attempt, ending: End) -> None:
        id = attempt.start.id
        if attempt._hold is not None:
            ticket, expiry = attempt._hold
            self.holds[id] = (ticket, self._loop.call_later(expiry, self._release, id, False))
        wanted = self._forget(id) is not None
        if wanted:
            self.outbox.end(id, ending)
        if not wanted or ending.error.code:
            self._release(id, False)

    def _forget(self, id: int) -> asyncio.Task[None] | None:
        if id not in self.running:
            return None
        attempt, task = self.running.pop(id)
        self._fresh.pop(id, None)
        self.attempts_on[attempt.start.rank] -= 1
        self.tokens_on[attempt.start.rank] -= attempt.start.active_tokens
        self._host.work_changed(self)
        return task

    def _cancel(self, id: int) -> None:
        if task := self._forget(id):
            task.cancel()
        if reservation := self.reservations.pop(id, None):
            reservation.cancel()
            self._early_tickets.pop(id, None)
            self._host.work_changed(self)
        self._release(id, False)

    # Held KV

    def _release(self, id: int, picked_up: bool) -> None:
        if id in self.holds:
            ticket, expiry = self.holds.pop(id)
            expiry.cancel()
            self._host.spawn(self._free(ticket, picked_up))

    async def _free(self, ticket: bytes, picked_up: bool) -> None:
        try:
            freed = await self._host.engine.release(ticket, picked_up)
        except Exception:
            log.exception("the engine failed to release KV")
            freed = False
        if not freed and (links := [self] if self in self._host.links else self._host.links):
            links[0].heart.pending.stranded += 1
            links[0].heart.beat_soon()

    # The rest

    async def _obey(self, command: Command) -> None:
        result = CommandResult(id=command.id)
        try:
            await self._host.commands.obey(command)
        except Failure as failure:
            result.error.CopyFrom(failure.status())
        except Exception as problem:
            log.exception("the engine failed a command")
            result.error.CopyFrom(_crash(problem).status())
        # Word that the engine is idle must not overtake the end of its last attempt.
        self.outbox.after_steps(AttachRequest(results=[result]))

    def unanswered(self) -> Iterable[Attempt]:
        self._fresh = {id: attempt for id, attempt in self._fresh.items() if not attempt.answered}
        return self._fresh.values()

    def _elsewhere(self) -> Elsewhere:
        others = [link for link in self._host.links if link is not self]
        prefill_on: Counter[int] = Counter()
        for link in others:
            for attempt in link.unanswered():
                prefill_on[attempt.start.rank] += attempt.start.prefill_tokens
        work = Elsewhere(
            attempts=sum(len(link.running) + len(link.reservations) for link in others),
            active_tokens=sum(link.tokens_on.total() for link in others),
            prefill_tokens=prefill_on.total(),
        )
        ranks = self._host.news.current.ranks
        for rank in range(ranks) if others and ranks > 1 else ():
            work.ranks.add(
                attempts=sum(link.attempts_on[rank] for link in others),
                active_tokens=sum(link.tokens_on[rank] for link in others),
                prefill_tokens=prefill_on[rank],
            )
        return work


def _crash(problem: BaseException) -> Failure:
    return Failure(error.REASON_ENGINE_FAILED, f"the engine raised {problem!r}")
