"""Each team's batches: creating, listing, cancelling and forgetting them. `Runner` runs them."""

import itertools
import re
import time
from collections.abc import Callable, Collection

from control_plane.batches import keys
from control_plane.batches.files import (
    INPUT_PURPOSE,
    MAX_KEPT_SECONDS,
    OUTPUT_PURPOSE,
    Files,
    cursor,
    kept_seconds,
)
from control_plane.store.store import Table
from data_plane.access.callers import Caller
from data_plane.contract.failure import Failure
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1.batch_record_pb2 import BatchRecord
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND, REASON_OVER_LIMIT

MAX_UNFINISHED = 100
_MAX_KEPT = 10_000
_DEFAULT_PAGE, _MAX_PAGE = 20, 100
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_MAX_WINDOW_SECONDS = 7 * 86_400


class Batches:
    """Every method raises Failure if the store does."""

    def __init__(self, table: Table, files: Files, on_change: Callable[[str], None]) -> None:
        """`on_change` gets the key of a batch that was created or cancelled."""
        self._table, self._files, self._on_change = table, files, on_change

    async def create(
        self,
        caller: Caller,
        key_reference: str,
        request: pb.CreateBatchRequest,
        apis: Collection[str],
    ) -> pb.Batch:
        owner, record = caller.owner, _new_record(request, apis)
        record.team, record.key_reference = caller.team, key_reference
        source = await self._files.find(owner, request.input_file_id, "input_file_id")
        if source.file.purpose != INPUT_PURPOSE:
            why = f"the input file must have the purpose {INPUT_PURPOSE!r}"
            raise Failure.invalid(why, "input_file_id")
        record.input.CopyFrom(source)
        if len(await self._table.keys(keys.owned(keys.ACTIVE, owner))) >= MAX_UNFINISHED:
            why = f"a team may have {MAX_UNFINISHED} unfinished batches; wait for one, or cancel it"
            raise Failure(REASON_OVER_LIMIT, why)
        if (used := (await self._files.usage(owner))[1]) > self._files.max_bytes():
            raise self._files.full(used)
        key = keys.owned(keys.BATCHES, owner, record.batch.id)
        if not await self._table.put(
            {key: record.SerializeToString(), keys.owned(keys.ACTIVE, owner, record.batch.id): b""},
            expected={keys.owned(keys.FILES, owner, source.file.id): source.SerializeToString()},
        ):
            raise Failure(REASON_NOT_FOUND, "the input file was just deleted", "input_file_id")
        self._on_change(key)
        return record.batch

    async def get(self, owner: str, id: str) -> pb.Batch:
        return BatchRecord.FromString(await self._stored(owner, id)).batch

    async def page(self, owner: str, request: pb.ListBatchesRequest) -> pb.ListBatchesResponse:
        limit = min(request.limit or _DEFAULT_PAGE, _MAX_PAGE)
        after = cursor(keys.BATCHES, owner, request.after)
        names = await self._table.keys(
            keys.owned(keys.BATCHES, owner), after=after, limit=limit + 1, reverse=True
        )
        records = map(
            BatchRecord.FromString, filter(None, await self._table.get_many(names[:limit]))
        )
        return pb.ListBatchesResponse(
            batches=[record.batch for record in records], has_more=len(names) > limit
        )

    async def cancel(self, owner: str, id: str) -> pb.Batch:
        key = keys.owned(keys.BATCHES, owner, id)
        while True:
            record = BatchRecord.FromString(stored := await self._stored(owner, id))
            batch = record.batch
            if batch.HasField("cancel_time"):
                return batch
            if record.outcome:
                state = pb.BatchState.Name(record.outcome).removeprefix("BATCH_STATE_").lower()
                raise Failure.invalid(f"the batch has {state}, and cannot be cancelled any more")
            batch.state = pb.BATCH_STATE_CANCELLING
            batch.cancel_time.GetCurrentTime()
            if await self._table.put({key: record.SerializeToString()}, expected={key: stored}):
                self._on_change(key)
                return batch

    async def sweep(self) -> None:
        """Forget the ended batches whose files must have expired, and each team's oldest."""
        oldest = time.time() - _MAX_WINDOW_SECONDS - MAX_KEPT_SECONDS
        names = [keys.owner_and_id(key) async for key in keys.scan(self._table, keys.BATCHES)]
        for _, owned in itertools.groupby(reversed(names), key=lambda name: name[0]):
            for newer, (owner, id) in enumerate(owned):
                if newer < _MAX_KEPT and keys.creation_time(id) > oldest:
                    continue
                if await self._table.get(keys.owned(keys.ACTIVE, owner, id)) is None:
                    await keys.delete_all(self._table, keys.ended(id))
                    await self._table.delete([keys.owned(keys.BATCHES, owner, id)])

    async def _stored(self, owner: str, id: str) -> bytes:
        key = keys.owned(keys.BATCHES, owner, id)
        if not keys.is_id(id) or (stored := await self._table.get(key)) is None:
            raise Failure(REASON_NOT_FOUND, f"no batch {id[:100]!r} is stored for this key")
        return stored


def _new_record(request: pb.CreateBatchRequest, apis: Collection[str]) -> BatchRecord:
    if request.endpoint not in apis:
        raise Failure.invalid(f"endpoint must be one of {', '.join(apis)}", "endpoint")
    labels = request.metadata
    if len(labels) > 16 or any(len(key) > 64 or len(labels[key]) > 512 for key in labels):
        why = "metadata may have 16 keys of up to 64 characters, with values of up to 512"
        raise Failure.invalid(why, "metadata")
    batch = pb.Batch(
        id=keys.new_id("batch_"),
        endpoint=request.endpoint,
        input_file_id=request.input_file_id,
        completion_window=request.completion_window or "24h",
        metadata=labels,
        state=pb.BATCH_STATE_VALIDATING,
    )
    batch.create_time.GetCurrentTime()
    batch.expire_time.CopyFrom(batch.create_time)
    batch.expire_time.seconds += _window_seconds(batch.completion_window)
    record = BatchRecord(batch=batch)
    record.output_expires_after.seconds = (
        kept_seconds(request.output_expires_after, "output_expires_after")
        if request.HasField("output_expires_after")
        else MAX_KEPT_SECONDS
    )
    for file, name in ((record.output.file, "output"), (record.errors.file, "error")):
        file.id, file.purpose = keys.new_id("file-"), OUTPUT_PURPOSE
        file.filename = f"{batch.id}_{name}.jsonl"
    return record


def _window_seconds(window: str) -> int:
    found = re.fullmatch("([0-9]{1,7})([smhd])", window)
    seconds = int(found[1]) * _UNIT_SECONDS[found[2]] if found else 0
    if not 0 < seconds <= _MAX_WINDOW_SECONDS:
        why = "completion_window must be a time of up to 7 days, such as '24h', '90m' or '3d'"
        raise Failure.invalid(why, "completion_window")
    return seconds
