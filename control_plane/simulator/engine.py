"""An engine under the virtual clock: chunked prefill, batched decoding and an LRU prefix cache.

It speaks the real protocol. Only an answer's first token travels alone: the others come with its
end, since no decision of the control plane depends on them.
"""

import heapq
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from control_plane.routing.prompt import BLOCK_TOKENS
from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import TracedRequest
from data_plane.contract.deltas import NO_TOKEN
from data_plane.runtime.clock import Clock
from data_plane.wire.outbox import Assembler
from tokenplane.v1.engine_pb2 import AttachRequest, AttachResponse, Hello, Start
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Profile, Role

MODEL = "simulated"


@dataclass(slots=True)
class _Job:
    start: Start
    request: TracedRequest
    cached_tokens: int = 0
    #: Tokens still to compute. None until the cache has been asked.
    to_prefill: int | None = None


class VirtualEngine:
    """Each step computes a chunk of prompts, in order of arrival, and a token of each answer."""

    #: Takes the engine's frames. Set when the link opens.
    send: Callable[[AttachRequest], None]

    def __init__(
        self,
        settings: SimulateSettings,
        prefill_rate: float,
        trace: Sequence[TracedRequest],
        clock: Clock,
    ) -> None:
        """A request's id is its place in `trace`."""
        self._settings = settings
        self._prefill_rate = prefill_rate
        self._trace = trace
        self._clock = clock
        #: The trace's blocks, least recently used first, with the router's hashes of each.
        self._cache: OrderedDict[int, Sequence[int]] = OrderedDict()
        self._prefilling: deque[_Job] = deque()
        self._received: list[_Job] = []
        self._receiving_until = 0.0
        #: A heap, by the step that ends each answer.
        self._decoding: list[tuple[int, int, _Job]] = []
        self._steps = 0
        self._stepping = False
        self._frame: AttachRequest | None = None
        self._fragments = Assembler()
        #: How many blocks were cached, by the request's place in the trace.
        self.blocks_found: dict[int, int] = {}

    def hello(self, name: str, role: Role.ValueType) -> Hello:
        profile = Profile(name=name, role=role, kind="virtual", capacity=self._settings.capacity)
        profile.models.add(name=MODEL)
        profile.transfers.add(method="virtual")
        profile.abilities.reports_cache = self._settings.cache_reports == "exact"
        return Hello(protocol_version=1, profile=profile)

    def receive(self, frame: AttachResponse) -> None:
        for reserve in frame.reserves:
            self._open_frame().step.events.add(id=reserve.id).reserved.SetInParent()
        for start in frame.starts:
            job = _Job(start, self._trace[int(start.request.request_id)])
            if start.leg.role == ROLE_DECODE:
                self._fetch_kv(job)
            else:
                self._prefilling.append(job)
                self._wake()
        if frame.HasField("fragment") and (whole := self._fragments.add(frame.fragment)):
            self.receive(AttachResponse.FromString(whole))
        self._flush()

    def _fetch_kv(self, job: _Job) -> None:
        def received() -> None:
            self._received.append(job)
            self._wake()

        now = self._clock.now()
        job.cached_tokens = job.start.leg.prefill_usage.cached_tokens
        duration = job.request.prompt_tokens / self._settings.transfer_rate
        self._receiving_until = max(self._receiving_until, now) + duration
        self._clock.call_later(self._receiving_until - now, received)

    def _wake(self) -> None:
        if not self._stepping:
            self._stepping = True
            self._clock.call_later(0, self._begin_step)

    def _begin_step(self) -> None:
        settings = self._settings
        ready, self._received = self._received, []
        budget = settings.chunk_tokens
        while self._prefilling and budget:
            job = self._prefilling[0]
            left = self._look_up(job) if job.to_prefill is None else job.to_prefill
            spent = min(left, budget)
            job.to_prefill = left - spent
            budget -= spent
            if not job.to_prefill:
                ready.append(self._prefilling.popleft())
                self._store(job)
        duration = settings.step_time + settings.step_time_per_request * len(self._decoding)
        duration += (settings.chunk_tokens - budget) / self._prefill_rate
        self._clock.call_later(duration, lambda: self._end_step(ready))

    def _end_step(self, ready: list[_Job]) -> None:
        self._steps += 1
        for job in ready:
            if job.start.leg.role == ROLE_PREFILL:
                self._end(job)
            else:
                self._say(job, "first")
                last_step = self._steps + job.request.output_tokens - 1
                heapq.heappush(self._decoding, (last_step, job.start.id, job))
        while self._decoding and self._decoding[0][0] <= self._steps:
            job = heapq.heappop(self._decoding)[2]
            self._say(job, " and the rest")
            self._end(job)
        self._flush()
        self._stepping = bool(self._prefilling or self._decoding or self._received)
        if self._stepping:
            self._begin_step()

    def _look_up(self, job: _Job) -> int:
        """Give the tokens to compute. The last one always is, as in real engines."""
        blocks, tokens = job.request.blocks, job.request.prompt_tokens
        missing = (at for at, block in enumerate(blocks) if block not in self._cache)
        found = next(missing, len(blocks))
        self.blocks_found[int(job.start.request.request_id)] = found
        job.cached_tokens = min(found * self._settings.block_tokens, tokens - 1)
        return tokens - job.cached_tokens

    def _store(self, job: _Job) -> None:
        """A prompt's tail is evicted before its head."""
        if job.start.leg.role == ROLE_DECODE:
            return
        size, cache, hashes = self._settings.block_tokens, self._cache, job.start.prefix_hashes[:]
        end = len(hashes)
        for at, block in reversed(list(enumerate(job.request.blocks))):
            begin = at * size // BLOCK_TOKENS
            cache[block], end = hashes[begin:end], begin
            cache.move_to_end(block)
        evicted: list[int] = []
        while len(cache) * size > self._settings.cache_tokens:
            evicted += cache.popitem(last=False)[1]
        if self._settings.cache_reports == "exact":
            # Evictions are read first, so what is gone again must not be listed as stored.
            gone, changes = set(evicted), self._open_frame().heartbeat.cache
            changes.stored[:] = [h for h in (*changes.stored, *hashes[::-1]) if h not in gone]
            changes.evicted.extend(evicted)

    def _say(self, job: _Job, text: str) -> None:
        step = self._open_frame().step
        step.ids.append(job.start.id)
        step.texts.append(text)
        step.token_ids.append(NO_TOKEN)

    def _end(self, job: _Job) -> None:
        step = self._open_frame().step
        end = step.events.add(id=job.start.id, position=len(step.ids)).end
        end.usage.prompt_tokens = job.request.prompt_tokens
        if self._settings.cache_reports != "none":
            end.usage.cached_tokens = job.cached_tokens
        if job.start.leg.role == ROLE_PREFILL:
            end.ticket = b"held"
        else:
            end.usage.completion_tokens = job.request.output_tokens

    def _open_frame(self) -> AttachRequest:
        if self._frame is None:
            self._frame = AttachRequest()
        return self._frame

    def _flush(self) -> None:
        if (frame := self._frame) is not None:
            self._frame = None
            self.send(frame)
