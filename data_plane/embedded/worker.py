"""Runs attempts on a loaded model: whole requests, or their prefill or decode leg."""

import asyncio
import functools
import itertools
import logging
import secrets

import numpy as np

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.embedded.job import Job
from data_plane.embedded.kv import KvPool, round_up_to_block
from data_plane.embedded.llama import Span
from data_plane.embedded.model import Model
from data_plane.embedded.prompts import count_prompt
from data_plane.embedded.scheduler import Scheduler
from data_plane.embedded.transfer import Held, KvFetch, KvServer
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Report
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.output_pb2 import Output, Usage

log = logging.getLogger("tokenplane.embedded")


class Worker:
    def __init__(self, model: Model, chunk: int, access: Access, report: Report) -> None:
        self.pool = KvPool(model.config, model.kv_tokens, report)
        self._model = model
        self._access = access
        self._scheduler = Scheduler(model.llama, self.pool, chunk, report)

    async def answer(self, attempt: Attempt) -> None:
        """Serve a whole request, or the decode leg of a disaggregated one."""
        job = await self._accept(attempt)
        attempt.count_prompt(job.prompt_tokens)
        try:
            if attempt.leg:
                await self._fetch(job)
            job.send_resumed_endings()
            await self._scheduler.complete(job, job.open_sequences())
        finally:
            self._scheduler.free(job.sequences)
        job.count_usage()

    async def count(self, attempt: Attempt) -> None:
        tokens = await asyncio.to_thread(count_prompt, attempt.request, self._model)
        attempt.output(Output(usage=Usage(prompt_tokens=tokens)))

    async def prefill(self, attempt: Attempt, server: KvServer) -> None:
        """Serve a prefill leg: compute its KV, and hold it under a ticket."""
        job = await self._accept(attempt)
        # Prompts that exceed the KV budget would wait forever for the earlier ones to be released,
        # so leave them to the decode engine.
        distinct = job.distinct_sequences()
        totals = itertools.accumulate(round_up_to_block(len(sequence)) for sequence in distinct)
        sequences = distinct[: sum(total <= self.pool.budget for total in totals)]
        free = functools.partial(self._scheduler.free, sequences)
        try:
            await self._scheduler.complete(job, sequences)
        except BaseException:
            free()
            raise
        ticket = secrets.token_bytes(16)
        kvs = [sequence.kv for sequence in sequences if sequence.kv is not None]
        server.held[ticket] = Held(self._model.llama.layout, kvs, free)
        attempt.hold(ticket)
        job.count_usage()

    async def check(self) -> None:
        """Health check: compute one token's logits. Needs no chat template, and detects NaNs."""
        llama, span = self._model.llama, Span([0], 0, self.pool.new_array(1))
        logits = await asyncio.to_thread(lambda: llama.logits(llama.forward([span])))
        if not np.isfinite(logits).all():
            raise Failure(REASON_ENGINE_FAILED, "the model's logits are not finite numbers")

    async def stop(self) -> None:
        await self._scheduler.stop()
        self.pool.clear()

    async def _accept(self, attempt: Attempt) -> Job:
        job = await asyncio.to_thread(Job, attempt, self._model)
        attempt.accept()
        return job

    async def _fetch(self, job: Job) -> None:
        fetch = KvFetch(job.distinct_sequences(), self.pool, self._model.config)
        try:
            await fetch.run(job.attempt.start.leg, self._model.llama.layout, self._access)
        except Failure as failure:
            log.warning("KV transfer failed, so prefilling locally: %s", failure.message)
            job.attempt.ending.kv_failed = True
        job.attempt.ending.kv_bytes = fetch.received
