"""Runs one batch for as long as this replica holds its lease.

A worker task validates the file and feeds its lines. The main loop alone writes to the store: it
records the results that have gathered, which also renews the lease and reveals a cancellation.
"""

import asyncio
import contextlib
import logging
import time
from collections import deque
from functools import partial

from control_plane.batches import content, ending, results
from control_plane.batches.context import RunContext
from control_plane.batches.feeder import Feeder
from control_plane.batches.lease import RENEW_SECONDS, Lease
from control_plane.batches.plan import plan_of
from data_plane.contract.failure import Failure
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.batch_record_pb2 import BatchRecord

log = logging.getLogger("tokenplane.batches")

# Results gather this long between two writes. A crash loses them, and their lines run again.
_GATHER_SECONDS = 0.05
_MAX_UNWRITTEN_BYTES = 4 << 20
_PACE_SECONDS = 60.0
# The team's total is measured each time the results have grown by this fraction of its cap.
_CAP_STEP = 1 / 64


class Run:
    def __init__(self, context: RunContext, owner: str, lease: Lease) -> None:
        self._context, self._owner, self._lease = context, owner, lease
        self._feeder: Feeder | None = None
        # The counts and the model, once the file has passed validation.
        self._validated = pb.Batch()
        self._unwritten = deque[results.Result]()
        self._unwritten_bytes = self._unmeasured_bytes = 0
        self._storage_problem = ""
        self._is_stopping = False
        self._woken = asyncio.Event()
        # The time, ended lines and output tokens after recent writes.
        self._progress = deque[tuple[float, int, int]]()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Record the finished lines, and leave the rest of the batch to any replica."""
        self._is_stopping = True
        self.wake()

    async def run(self) -> None:
        """Raises LeaseLost, or Failure if the store cannot be read."""
        if not self._lease.record.outcome:
            worker = asyncio.create_task(self._work())
            worker.add_done_callback(lambda _: self.wake())
            try:
                while not (decision := self._decision(worker)) and not self._is_stopping:
                    await self._record_progress()
                    with contextlib.suppress(TimeoutError):
                        async with asyncio.timeout(RENEW_SECONDS):
                            await self._woken.wait()
                    await asyncio.sleep(_GATHER_SECONDS * (not self._has_full_page))
                    self._woken.clear()
            finally:
                worker.cancel()
                await asyncio.gather(worker, return_exceptions=True)
            while self._unwritten:
                await self._record_progress()
            if decision is None:
                await self._lease.write(lambda record: record.ClearField("holder"))
                return
            await self._lease.write(partial(self._decide, *decision))
        await ending.end(self._context, self._owner, self._lease)

    async def _work(self) -> list[pb.BatchError]:
        """Run every line, or return why the batch fails."""
        context, record = self._context, self._lease.record
        try:
            async with context.planning:
                pages, endpoint = content.pages(context.table, record.input), record.batch.endpoint
                endpoints = await context.endpoints()
                plan = await plan_of(pages, endpoint, endpoints, context.max_line_bytes)
            if plan.errors:
                return plan.errors
            self._validated.counts.total = len(plan.offsets)
            self._validated.model = next(iter(plan.lanes)) if len(plan.lanes) == 1 else ""
            ended = await ending.ended_positions(context.table, record.batch.id)
            self._feeder = Feeder(context, record, plan, ended, self._may_send, self._add_result)
            del ended
            self.wake()
            await self._feeder.run()
        except Failure as failure:
            if failure.reason == error.REASON_UNAVAILABLE:
                raise
            if failure.reason == error.REASON_UNAUTHENTICATED:
                why = "the API key that created the batch is no longer valid"
                return [pb.BatchError(code="invalid_api_key", message=why)]
            return [pb.BatchError(code=failure.label, message=failure.message)]
        except Exception:  # Otherwise every replica would take the batch and fail, in turn.
            log.exception("batch %s failed", record.batch.id)
            return [pb.BatchError(code="internal", message="an error in the router; see its log")]
        return []

    def _may_send(self) -> bool:
        return (
            self._unwritten_bytes < _MAX_UNWRITTEN_BYTES
            and self._lease.is_current
            and not self._storage_problem
            and not self._context.plane.stopping
        )

    def _add_result(self, result: results.Result) -> None:
        self._unwritten.append(result)
        self._unwritten_bytes += len(result.text)
        self.wake()

    @property
    def _has_full_page(self) -> bool:
        return self._unwritten_bytes >= content.PAGE_BYTES

    def _decision(
        self, worker: asyncio.Task[list[pb.BatchError]]
    ) -> tuple[pb.BatchState.ValueType, list[pb.BatchError]] | None:
        batch = self._lease.record.batch
        if batch.state == pb.BATCH_STATE_CANCELLING:
            return pb.BATCH_STATE_CANCELLED, []
        if worker.done():
            errors = worker.result()
            return pb.BATCH_STATE_FAILED if errors else pb.BATCH_STATE_COMPLETED, errors
        if time.time() >= batch.expire_time.ToMilliseconds() / 1000:
            return pb.BATCH_STATE_EXPIRED, []
        return None

    def _decide(
        self, outcome: pb.BatchState.ValueType, errors: list[pb.BatchError], record: BatchRecord
    ) -> None:
        self._note_state(record)
        batch = record.batch
        batch.waiting_for = ""
        if batch.state == pb.BATCH_STATE_CANCELLING:
            record.outcome = pb.BATCH_STATE_CANCELLED
            return
        record.outcome = outcome
        batch.errors.extend(errors)
        if batch.state == pb.BATCH_STATE_IN_PROGRESS:
            batch.state = pb.BATCH_STATE_FINALIZING
            batch.finalize_time.GetCurrentTime()

    async def _record_progress(self) -> None:
        page, size = [], 0
        while self._unwritten and size < content.PAGE_BYTES:
            page.append(self._unwritten.popleft())
            size += len(page[-1].text)

        def change(record: BatchRecord) -> content.Changes:
            self._note_state(record)
            return results.add(record, page)

        await self._lease.write(change)
        self._unwritten_bytes -= size
        if self._unwritten or self._lease.record.batch.state == pb.BATCH_STATE_CANCELLING:
            self.wake()
        if self._feeder:
            self._note_pace()
        await self._check_storage(size)

    def _note_state(self, record: BatchRecord) -> None:
        if self._feeder is None:
            return
        batch = record.batch
        batch.MergeFrom(self._validated)
        batch.waiting_for = self._storage_problem or self._feeder.waiting_for
        record.known_models[:] = sorted(self._feeder.known_models)
        if batch.state == pb.BATCH_STATE_VALIDATING:
            batch.state = pb.BATCH_STATE_IN_PROGRESS
            batch.start_time.GetCurrentTime()

    async def _check_storage(self, written: int) -> None:
        """Hold further lines while the team's files and results are over its cap."""
        files = self._context.files
        self._unmeasured_bytes += written
        if self._storage_problem or self._unmeasured_bytes > _CAP_STEP * files.max_bytes():
            with contextlib.suppress(Failure):
                _, used = await files.usage(self._owner)
                self._storage_problem = files.full(used).message if used > files.max_bytes() else ""
                self._unmeasured_bytes = 0

    def _note_pace(self) -> None:
        now, batch = time.monotonic(), self._lease.record.batch
        ended = batch.counts.completed + batch.counts.failed
        self._progress.append((now, ended, batch.usage.output_tokens))
        while self._progress[0][0] < now - _PACE_SECONDS:
            self._progress.popleft()

    def status(self) -> pb.BatchStatus:
        record = self._lease.record
        status = pb.BatchStatus(batch=record.batch, team=record.team)
        status.batch.ClearField("metadata")
        status.batch.ClearField("errors")
        status.in_flight = self._feeder.in_flight if self._feeder else 0
        if self._progress:
            (since, lines_then, tokens_then), (_, lines, tokens) = (
                self._progress[0],
                self._progress[-1],
            )
            seconds = max(time.monotonic() - since, RENEW_SECONDS)
            status.tokens_per_second = (tokens - tokens_then) / seconds
            if lines > lines_then:
                left = record.batch.counts.total - lines
                status.time_left.FromSeconds(round(left * seconds / (lines - lines_then)))
        return status
