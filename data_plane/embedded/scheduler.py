"""Continuous batching with chunked prefill.

Each step decodes one token for every running sequence and prefills at most one prompt chunk.
Sequences are scheduled in arrival order. When KV memory runs out, the newest sequence is preempted
and its KV becomes a prefix cache entry. When it is scheduled again it reuses what is still cached
and recomputes the rest.
"""

import asyncio
import contextlib
import logging
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from data_plane.contract.failure import Failure
from data_plane.embedded.config import Floats
from data_plane.embedded.job import Job, SampledToken, Sequence
from data_plane.embedded.kv import Kv, KvPool
from data_plane.embedded.llama import Llama, Span
from data_plane.sdk.engine import Report
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Load

log = logging.getLogger("tokenplane.embedded")

_MAX_BATCH_SIZE = 64
# The polling interval for sequences that are paused, or wait for transfers to free KV memory.
_RETRY_SECONDS = 0.02


class _Work(NamedTuple):
    sequence: Sequence
    kv: Kv
    span: Span

    @property
    def completes(self) -> bool:
        """Whether the span includes the sequence's last token, so that a token can be sampled."""
        return self.span.start + len(self.span.tokens) == len(self.sequence)


class Scheduler:
    """Schedules on the event loop. The model, sampling and KV copies run in a thread."""

    def __init__(self, llama: Llama, pool: KvPool, chunk: int, report: Report) -> None:
        self._llama = llama
        self._pool = pool
        self._chunk = chunk
        self._report = report
        self._load = Load()
        self._sequences: dict[Sequence, None] = {}  # An ordered set.
        self._changed = asyncio.Event()
        self._stopping = False
        self._task = asyncio.create_task(self._run())

    async def complete(self, job: Job, sequences: list[Sequence]) -> None:
        """Run a job's sequences to completion. Prefill-only sequences keep their KV afterwards."""
        self._sequences.update(dict.fromkeys(sequences))
        self._changed.set()
        try:
            if sequences:
                await job.ended.wait()
        finally:
            for sequence in sequences:
                self._sequences.pop(sequence, None)
        if job.failure:
            raise job.failure

    def free(self, sequences: Iterable[Sequence]) -> None:
        """Release the sequences' KV to the prefix cache."""
        for sequence in sequences:
            if sequence.kv is not None:
                self._pool.release(sequence.kv)
                sequence.kv = None
        self._changed.set()

    async def stop(self) -> None:
        """Stop scheduling, and wait until the model is no longer in use."""
        self._stopping = True
        self._changed.set()
        await self._task

    async def _run(self) -> None:
        while not self._stopping:
            try:
                stepped = await self._step()
            except Exception as problem:
                log.exception("a step failed")
                self._fail_all(Failure(REASON_ENGINE_FAILED, f"the model failed: {problem}"))
                continue
            if not stepped and not self._stopping:
                self._changed.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RETRY_SECONDS if self._sequences else None):
                        await self._changed.wait()

    async def _step(self) -> bool:
        """Run one batch. Return False if nothing could be scheduled."""
        batch = await self._plan()
        self._report_load(len(batch))
        if not batch:
            return False
        samples = await asyncio.to_thread(self._compute, batch)
        for work in batch:
            work.kv.extend(work.span.tokens)
            if work.sequence in self._sequences and work.completes:
                self._advance(work, samples.get(work.sequence))
        return True

    async def _plan(self) -> list[_Work]:
        batch: list[_Work] = []
        chunk_spent = memory_full = False
        for sequence in list(self._sequences):
            if len(batch) == _MAX_BATCH_SIZE:
                break
            if sequence not in self._sequences:
                continue
            if sequence.job.attempt.paused:
                self.free([sequence])
                continue
            # Admit a sequence only when it can run, so that it reuses earlier sequences' prefixes.
            if sequence.kv is None and (chunk_spent or memory_full):
                continue
            if (kv := await self._allocate(sequence)) is None:
                memory_full = True
                continue
            tokens = sequence.tokens[len(kv) : len(kv) + self._chunk]
            if len(sequence) - len(kv) > 1:
                if chunk_spent:
                    continue
                chunk_spent = True
            batch.append(_Work(sequence, kv, Span(tokens, len(kv), kv.array)))
        # A job can be cancelled during a KV copy, and another sequence may now own its KV.
        return [work for work in batch if work.sequence in self._sequences]

    async def _allocate(self, sequence: Sequence) -> Kv | None:
        """Allocate KV for a sequence, preempting newer ones. Return None if it does not fit."""
        if (kv := sequence.kv) is None:
            return await self._admit(sequence)
        while not self._pool.claim(kv, len(sequence)):
            newest = next(other for other in reversed(self._sequences) if other.kv is not None)
            self.free([newest])
            if newest is sequence:
                return None
        await self._fill(kv, kv, len(kv))
        return kv

    async def _admit(self, sequence: Sequence) -> Kv | None:
        # The last token is always computed, since its logits are needed.
        source, shared = self._pool.find(sequence.job.salt, sequence.tokens[:-1])
        if source is not None and shared == len(source) and self._pool.is_idle(source):
            kv = source
        else:
            kv = self._pool.new(sequence.job.salt)
        if not self._pool.claim(kv, len(sequence)):
            return None
        sequence.kv = kv
        if sequence.cached is None:
            sequence.cached = min(shared, len(sequence.prompt))
        await self._fill(kv, kv if source is None else source, shared)
        return kv

    async def _fill(self, kv: Kv, source: Kv, length: int) -> None:
        """Grow `kv`'s array to its capacity, copying the first `length` tokens from `source`."""
        if kv.array.shape[-2] < kv.capacity:
            array, tokens = self._pool.new_array(kv.capacity), source.tokens[:length]
            await asyncio.to_thread(
                np.copyto, array[..., :length, :], source.array[..., :length, :]
            )
            kv.array, kv.tokens = array, tokens

    def _compute(self, batch: list[_Work]) -> dict[Sequence, SampledToken]:
        hidden = self._llama.forward([work.span for work in batch])
        due = {
            row: work.sequence
            for row, work in enumerate(batch)
            if work.completes and not work.sequence.job.only_prefills
        }
        logits: Iterable[Floats] = self._llama.logits(hidden[list(due)]) if due else ()
        return {
            sequence: sequence.job.sample_token(sequence, scores)
            for sequence, scores in zip(due.values(), logits, strict=True)
        }

    def _advance(self, work: _Work, sampled: SampledToken | None) -> None:
        """Handle a sequence whose tokens are all computed. `sampled` is None if prefill-only."""
        sequence, job = work.sequence, work.sequence.job
        if not sequence.prefilled and sequence.prompt is job.sequences[0].prompt:
            self._pool.publish(work.kv, job.hashes)
        sequence.prefilled = True
        if sampled is not None:
            job.send(sequence, sampled)
            if not sequence.answer.finish_reason:
                return
            self.free([sequence])
        del self._sequences[sequence]
        if not any(sibling in self._sequences for sibling in job.sequences):
            job.ended.set()

    def _fail_all(self, failure: Failure) -> None:
        for sequence in self._sequences:
            sequence.job.failure = failure
            sequence.job.ended.set()
        self._sequences.clear()

    def _report_load(self, running: int) -> None:
        waiting, usage = len(self._sequences) - running, self._pool.used / self._pool.budget
        load = Load(running=running, waiting=waiting, kv_usage=usage)
        if load != self._load:
            self._load = load
            self._report.load(load)
