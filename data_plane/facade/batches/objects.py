"""The JSON of OpenAI's file and batch objects."""

from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec
from google.protobuf.timestamp_pb2 import Timestamp

from data_plane.codec.jsontext import Object, load_object
from data_plane.contract.failure import Failure
from tokenplane.v1 import batch_pb2 as pb


class _ExpiresAfter(msgspec.Struct):
    seconds: Annotated[int, msgspec.Meta(ge=0, le=1 << 32)]
    anchor: Literal["created_at"] = "created_at"


class _Creation(msgspec.Struct):
    input_file_id: str
    endpoint: str
    completion_window: str = ""
    metadata: dict[str, str] | None = None
    output_expires_after: _ExpiresAfter | None = None


def creation_of(body: bytes) -> pb.CreateBatchRequest:
    try:
        fields = msgspec.convert(load_object(body), _Creation)
    except msgspec.ValidationError as problem:
        raise Failure.invalid(f"the body is invalid: {problem}") from None
    request = pb.CreateBatchRequest(
        input_file_id=fields.input_file_id,
        endpoint=fields.endpoint,
        completion_window=fields.completion_window,
        metadata=fields.metadata,
    )
    if fields.output_expires_after:
        request.output_expires_after.seconds = fields.output_expires_after.seconds
    return request


def file_object(file: pb.File) -> Object:
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.size,
        "created_at": file.create_time.seconds,
        "expires_at": file.expire_time.seconds,
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
        "status_details": None,
    }


def batch_object(batch: pb.Batch) -> Object:
    status = pb.BatchState.Name(batch.state).removeprefix("BATCH_STATE_").lower()
    errors = [
        {"code": x.code, "message": x.message, "param": x.param or None, "line": x.line or None}
        for x in batch.errors
    ]
    counts, usage = batch.counts, batch.usage
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model or None,
        "input_file_id": batch.input_file_id,
        "completion_window": batch.completion_window,
        "status": status,
        "errors": {"object": "list", "data": errors} if errors else None,
        "output_file_id": batch.output_file_id or None,
        "error_file_id": batch.error_file_id or None,
        "created_at": _seconds(batch.create_time),
        "in_progress_at": _seconds(batch.start_time),
        "expires_at": _seconds(batch.expire_time),
        "finalizing_at": _seconds(batch.finalize_time),
        "cancelling_at": _seconds(batch.cancel_time),
        **{
            f"{final}_at": _seconds(batch.end_time) if final == status else None
            for final in ("completed", "failed", "expired", "cancelled")
        },
        "request_counts": {
            "total": counts.total,
            "completed": counts.completed,
            "failed": counts.failed,
        },
        "usage": {
            "input_tokens": usage.input_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.input_tokens + usage.output_tokens,
        },
        "metadata": dict(batch.metadata) or None,
        "waiting_for": batch.waiting_for or None,
    }


def list_object(items: Sequence[Object], limit: int, has_more: bool, ascending: bool) -> Object:
    """Merge the replicas' pages into one. Ids sort by creation time."""
    by_id = {item["id"]: item for item in items}
    ids = sorted(by_id, reverse=not ascending)[:limit]
    return {
        "object": "list",
        "data": [by_id[id] for id in ids],
        "first_id": ids[0] if ids else None,
        "last_id": ids[-1] if ids else None,
        "has_more": has_more or len(by_id) > limit,
    }


def _seconds(time: Timestamp) -> int | None:
    return time.seconds or None
