"""Connects a simulated engine to the replicas, over the real engine protocol.

Only an answer's first token is sent on its own. The rest is sent with the end of the attempt,
because no control plane decision depends on the tokens in between.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from control_plane.admission.prompt import BLOCK_TOKENS
from control_plane.fleet.link import Link
from control_plane.plane import ControlPlane
from control_plane.simulator.engine import MODEL, VirtualEngine, Work
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from data_plane.contract.deltas import NO_TOKEN
from data_plane.contract.other_attempts import GATHER_SECONDS, began, ended, first_token
from data_plane.runtime.clock import Clock
from data_plane.wire.outbox import Assembler
from tokenplane.v1.engine_pb2 import (
    AttachRequest,
    AttachResponse,
    Heartbeat,
    Hello,
    OtherAttempt,
    Start,
)
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Profile, Role


class _Uplink:
    """One replica's link. As in the SDK, steps are sent at once and heartbeats are batched."""

    def __init__(self, link: Link, clock: Clock) -> None:
        self.link = link
        self.fragments = Assembler()
        self.attempts = self.active_tokens = 0
        self._clock = clock
        self._frame: AttachRequest | None = None
        self._beat: Heartbeat | None = None

    def frame(self) -> AttachRequest:
        if self._frame is None:
            self._frame = AttachRequest()
            self._clock.call_later(0, self._send_frame)
        return self._frame

    def beat(self) -> Heartbeat:
        if self._beat is None:
            self._beat = Heartbeat()
            self._clock.call_later(GATHER_SECONDS, self._send_beat)
        return self._beat

    def _send_frame(self) -> None:
        frame, self._frame = self.frame(), None
        self.link.handle(frame)

    def _send_beat(self) -> None:
        beat, self._beat = self.beat(), None
        self.link.handle(AttachRequest(heartbeat=beat))


@dataclass(slots=True)
class _Attempt:
    uplink: _Uplink
    id: int
    #: The attempt's `OtherAttempt.id`, as reported to the other replicas.
    number: int
    active_tokens: int
    prefix_hashes: Sequence[int]


class VirtualHost:
    def __init__(
        self,
        settings: SimulateSettings,
        prefill_rate: float,
        requests: Mapping[str, TracedRequest],
        clock: Clock,
    ) -> None:
        """`requests` maps request ids to the requests in flight."""
        self.engine = VirtualEngine(settings, prefill_rate, clock, self)
        self._settings = settings
        self._is_exact = settings.cache_reports == "exact"
        self._requests = requests
        self._clock = clock
        self._uplinks: list[_Uplink] = []
        self._attempts: dict[Work, _Attempt] = {}
        self._numbers = itertools.count()
        #: For each cached block that was reported, the router's prefix hashes that it covers.
        self._hashes: dict[int, Sequence[int]] = {}

    def attach(self, plane: ControlPlane, name: str, role: Role.ValueType) -> None:
        settings = self._settings
        profile = Profile(name=name, role=role, kind="virtual", capacity=settings.capacity)
        profile.kv_memory_tokens = settings.cache_tokens
        if settings.tier_tokens and settings.announce_tier:
            profile.kv_memory_tokens = settings.tier_tokens
            profile.kv_device_tokens = settings.cache_tokens
        profile.models.add(name=MODEL)
        profile.transfers.add(method="virtual")
        profile.abilities.reports_cache = self._is_exact
        link = plane.attach(AttachRequest(hello=Hello(protocol_version=1, profile=profile)))
        self._uplinks.append(uplink := _Uplink(link, self._clock))

        def deliver() -> None:
            for frame in link.outbox.frames():
                self._receive(uplink, frame)
            link.outbox.when_ready(lambda: self._clock.call_later(0, deliver))

        deliver()

    def _receive(self, uplink: _Uplink, data: bytes) -> None:
        frame = AttachResponse.FromString(data)
        for reserve in frame.reserves:
            uplink.frame().step.events.add(id=reserve.id).reserved.SetInParent()
        for start in frame.starts:
            self._start(uplink, start)
        if frame.HasField("fragment") and (whole := uplink.fragments.add(frame.fragment)):
            self._receive(uplink, whole)

    def _start(self, uplink: _Uplink, start: Start) -> None:
        role, hashes = start.leg.role, start.prefix_hashes[:]
        work = Work(self._requests[start.request.request_id], role != ROLE_DECODE)
        work.generates = role != ROLE_PREFILL
        work.cached_tokens = start.leg.prefill_usage.cached_tokens
        attempt = _Attempt(uplink, start.id, next(self._numbers), start.active_tokens, hashes)
        self._attempts[work] = attempt
        uplink.attempts += 1
        uplink.active_tokens += attempt.active_tokens
        for beat in self._report_to_others(work, began(attempt.number, start)):
            if not self._is_exact:
                beat.cache.stored.extend(hashes)
        self.engine.submit(work)

    # EngineListener

    def computed(self, work: Work) -> None:
        attempt = self._attempts[work]
        if work.generates:
            _send_text(attempt, "first")
        if self._is_exact and work.computes_prompt and self._settings.cache_tokens:
            self._report_stored(work, attempt.prefix_hashes)
        self._report_to_others(work, first_token(attempt.number))

    def ended(self, work: Work) -> None:
        attempt, request = self._attempts[work], work.request
        if work.generates:
            _send_text(attempt, " and the rest")
        step = attempt.uplink.frame().step
        end = step.events.add(id=attempt.id, position=len(step.ids)).end
        end.usage.prompt_tokens = request.prompt_tokens
        if self._settings.cache_reports != "none":
            end.usage.cached_tokens = work.cached_tokens
        if work.generates:
            end.usage.completion_tokens = request.output_tokens
        else:
            end.ticket = b"held"
        attempt.uplink.attempts -= 1
        attempt.uplink.active_tokens -= attempt.active_tokens
        self._report_to_others(work, ended(attempt.number, True, end.usage.completion_tokens))
        del self._attempts[work]

    def evicted(self, blocks: Sequence[int]) -> None:
        if not (gone := [each for block in blocks for each in self._hashes.pop(block, ())]):
            return
        for uplink in self._uplinks:
            # A replica applies evictions before stores, so a block that was stored and then evicted
            # within one frame must be removed from `stored`.
            changes = uplink.frame().heartbeat.cache
            if changes.stored:
                changes.stored[:] = itertools.filterfalse(set(gone).__contains__, changes.stored)
            changes.evicted.extend(gone)

    def _report_stored(self, work: Work, hashes: Sequence[int]) -> None:
        """Report new blocks, and the last cache hit again, since this prompt may extend it."""
        size, blocks = self._settings.block_tokens, work.request.blocks
        first = max(work.blocks_reported - 1, 0)
        for at in range(first, len(blocks)):
            end = (at + 1) * size // BLOCK_TOKENS if at + 1 < len(blocks) else len(hashes)
            own = hashes[at * size // BLOCK_TOKENS : end]
            self._hashes[blocks[at]] = [*dict.fromkeys((*self._hashes.get(blocks[at], ()), *own))]
        for uplink in self._uplinks:
            uplink.frame().heartbeat.cache.stored.extend(hashes[first * size // BLOCK_TOKENS :])

    def _report_to_others(self, work: Work, event: OtherAttempt) -> list[Heartbeat]:
        """Report an attempt event to the other replicas. Returns their pending heartbeats."""
        beats = []
        for uplink in self._uplinks:
            if uplink is not self._attempts[work].uplink:
                beats.append(beat := uplink.beat())
                others = [each for each in self._uplinks if each is not uplink]
                beat.elsewhere.attempts = sum(each.attempts for each in others)
                beat.elsewhere.active_tokens = sum(each.active_tokens for each in others)
                if work.computes_prompt:
                    beat.other_attempts.append(event)
        return beats


def _send_text(attempt: _Attempt, text: str) -> None:
    step = attempt.uplink.frame().step
    step.ids.append(attempt.id)
    step.texts.append(text)
    step.token_ids.append(NO_TOKEN)
