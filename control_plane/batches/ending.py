"""Ends a batch whose outcome is decided. Another replica can take over after any step."""

import contextlib
from functools import partial

from control_plane.batches import content, keys, lines, results
from control_plane.batches.context import RunContext
from control_plane.batches.lease import Lease
from control_plane.store.store import Table
from data_plane.contract.batches import MAX_FILE_BYTES
from data_plane.contract.failure import Failure
from data_plane.runtime.large import off_loop
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1.batch_record_pb2 import BatchRecord, EndedLines
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND

_UNANSWERED = {
    pb.BATCH_STATE_EXPIRED: ("batch_expired", "the completion window ended first"),
    pb.BATCH_STATE_CANCELLED: ("batch_cancelled", "the batch was cancelled first"),
    pb.BATCH_STATE_FAILED: ("batch_failed", "the batch failed first; see its errors"),
}


async def ended_positions(table: Table, batch_id: str) -> set[int]:
    """The positions of the lines that are in the output or the error file."""
    return {
        position
        async for _, data in table.items(keys.ended(batch_id))
        for position in EndedLines.FromString(data).positions
    }


async def end(context: RunContext, owner: str, lease: Lease) -> None:
    batch = lease.record.batch
    if batch.counts.completed + batch.counts.failed < batch.counts.total:
        try:
            await _list_unanswered(context.table, lease)
        except Failure as failure:
            if failure.reason != REASON_NOT_FOUND:  # Without the input file, the ids are unknown.
                raise
    await lease.write(partial(_publish, owner))
    with contextlib.suppress(Failure):  # The sweep deletes these too.
        await keys.delete_all(context.table, keys.ended(batch.id))
        await context.files.release(owner, batch.input_file_id)


async def _list_unanswered(table: Table, lease: Lease) -> None:
    """Add each line that has no result to the error file."""
    record, first = lease.record, 0
    ended = await ended_positions(table, record.batch.id)

    def errors_of(group: list[lines.RawLine], first: int) -> list[results.Result]:
        return [
            results.unanswered(
                position,
                results.request_id_of(record.batch.id, position),
                lines.parse(raw.text or b"", record.batch.endpoint).custom_id,
                *_UNANSWERED[record.outcome],
            )
            for position, raw in enumerate(group, first)
            if position not in ended
        ]

    async for group in lines.split(content.pages(table, record.input), MAX_FILE_BYTES):
        await lease.write(partial(results.add, results=await off_loop(errors_of, group, first)))
        first += len(group)


def _publish(owner: str, record: BatchRecord) -> content.Changes:
    batch = record.batch
    batch.state = record.outcome
    batch.end_time.GetCurrentTime()
    changes: content.Changes = {keys.owned(keys.ACTIVE, owner, batch.id): None}
    for field, written in (("output_file_id", record.output), ("error_file_id", record.errors)):
        if written.chunks:
            file = written.file
            setattr(batch, field, file.id)
            file.create_time.CopyFrom(batch.end_time)
            file.expire_time.seconds = batch.end_time.seconds + record.output_expires_after.seconds
            changes[keys.owned(keys.FILES, owner, file.id)] = written.SerializeToString()
    return changes
