"""The simulated engine: the real protocol and realistic timing, with synthetic text."""

import asyncio
import logging
import secrets
import time

from data_plane.contract.failure import Failure
from data_plane.contract.requests import choice_count
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine, Report
from data_plane.sdk.ranges import check_ranges
from data_plane.simulated.cache import BlockCache
from data_plane.simulated.job import Job, prompts_of
from data_plane.simulated.settings import SimulatedSettings
from tokenplane.v1.error_pb2 import REASON_CONTEXT_EXCEEDED
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Abilities, Model, Profile, Transfer

log = logging.getLogger("tokenplane.simulated")

# The size per token that a decode leg reports for its simulated KV transfer.
KV_BYTES_PER_TOKEN = 1024


class SimulatedEngine(Engine):
    """Simulates continuous batching with chunked prefill.

    Each step prefills one chunk in arrival order and decodes one token per running request. All
    sampling parameters except max_tokens and n are ignored.
    """

    _report: Report

    def __init__(self, settings: SimulatedSettings) -> None:
        self._settings = settings
        self._cache = BlockCache(settings.cache_tokens)
        # Ordered sets.
        self._prefilling: dict[Job, None] = {}
        self._decoding: dict[Job, None] = {}
        self._work = asyncio.Event()
        #: The tickets of the prefill legs whose KV is held.
        self.held: set[bytes] = set()

    @property
    def running(self) -> int:
        """The number of attempts in progress."""
        return len(self._prefilling) + len(self._decoding)

    async def describe(self) -> Profile:
        log.warning("this engine is simulated: it has no model, and its text means nothing")
        return Profile(
            kind="simulated",
            kv_memory_tokens=self._settings.cache_tokens,
            models=[Model(name=self._settings.model, context_limit=self._settings.context_limit)],
            abilities=Abilities(resumes=True, reports_cache=True, works_alone=True),
            transfers=[Transfer(method="simulated")],
        )

    async def generate(self, attempt: Attempt) -> None:
        self._check(attempt)
        job, leg = Job(attempt, self._settings.answer_tokens), attempt.leg
        if leg and leg.ticket:
            attempt.ending.usage.cached_tokens = leg.prefill_usage.cached_tokens
            attempt.ending.kv_bytes = job.prompt_tokens * KV_BYTES_PER_TOKEN
            self._decoding[job] = None
        else:
            self._prefilling[job] = None
        if self._settings.step_time or self._settings.prefill_rate:
            # Otherwise the first token follows immediately and implies acceptance.
            attempt.accept()
        self._work.set()
        try:
            await job.done
        finally:
            self._prefilling.pop(job, None)
            self._decoding.pop(job, None)
        if _only_prefills(attempt):
            ticket = secrets.token_bytes(16)
            self.held.add(ticket)
            attempt.hold(ticket)
            attempt.usage(job.prompt_tokens, 0)
        else:
            attempt.usage(job.prompt_tokens, job.length * choice_count(attempt.request))

    async def watch(self, report: Report) -> None:
        self._report = report
        while True:
            await self._work.wait()
            self._work.clear()
            due = time.monotonic()
            while self.running:
                due = await self._step(due)

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        self.held.discard(ticket)
        return True

    async def clear_cache(self) -> None:
        self._report.evicted(self._cache.clear())

    async def clear_weights(self) -> None:
        await self.clear_cache()

    async def update_weights(self, source: str) -> None:
        await self.clear_cache()

    def _check(self, attempt: Attempt) -> None:
        check_ranges(attempt.sampling)
        length, limit = attempt.max_tokens, self._settings.context_limit
        if limit and max(tokens for _, tokens in prompts_of(attempt)) + (length or 1) > limit:
            field = "messages" if attempt.request.HasField("chat") else "prompt"
            message = f"{field} and max_tokens together exceed the context of {limit} tokens"
            raise Failure(REASON_CONTEXT_EXCEEDED, message, field)

    async def _step(self, began: float) -> float:
        """Run one step and return the start time of the next.

        The loop's own overhead counts towards the step time, but a late step does not shorten later
        ones.
        """
        settings = self._settings
        prefilled, tokens = self._prefill()
        duration = settings.step_time + settings.step_time_per_request * len(self._decoding)
        if settings.prefill_rate:
            duration += tokens / settings.prefill_rate
        now = time.monotonic()
        due = max(began + duration, now)
        await asyncio.sleep(due - now)
        for job in prefilled:
            self._end_prefill(job)
        busy = bool(self._prefilling)
        for job in self._decoding:
            if not job.attempt.paused and not job.done.done():
                busy = True
                if job.decode():
                    job.end()
        if not busy and not duration and self._decoding:
            # Steps take no time and all jobs are paused: avoid spinning.
            await asyncio.sleep(0.001)
        return due

    def _prefill(self) -> tuple[list[Job], int]:
        """Prefill one chunk. Return the jobs whose prefill completed, and the tokens used."""
        prefilled, budget = [], self._settings.chunk_tokens
        for job in self._prefilling:
            if job.to_prefill is None:
                cached = self._cache.cached_tokens(job.attempt.prefix_hashes, job.prompt_tokens)
                job.attempt.ending.usage.cached_tokens = cached
                job.to_prefill = job.prompt_tokens - cached
            spent = min(job.to_prefill, budget)
            job.to_prefill -= spent
            budget -= spent
            if not job.to_prefill:
                prefilled.append(job)
            if not budget:
                break
        return prefilled, self._settings.chunk_tokens - budget

    def _end_prefill(self, job: Job) -> None:
        if job not in self._prefilling:
            return  # The job was cancelled during the step.
        del self._prefilling[job]
        job.attempt.count_prompt(job.prompt_tokens)
        if hashes := list(job.attempt.prefix_hashes):
            evicted = self._cache.store(hashes, job.prompt_tokens)
            self._report.stored(reversed(hashes))
            if evicted:
                self._report.evicted(evicted)
        if _only_prefills(job.attempt):
            job.end()
        else:
            self._decoding[job] = None


def _only_prefills(attempt: Attempt) -> bool:
    return attempt.start.leg.role == ROLE_PREFILL
