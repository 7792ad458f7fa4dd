"""The lines of a batch's output and error files, and how they are added to its record."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from control_plane.batches import content, keys
from data_plane.contract.batches import LineReply
from tokenplane.v1.batch_pb2 import BatchUsage
from tokenplane.v1.batch_record_pb2 import BatchRecord, EndedLines


class Result(NamedTuple):
    position: int
    #: The line for the output or error file, with its line break.
    text: bytes
    #: None if the line failed.
    usage: BatchUsage | None


def request_id_of(batch_id: str, position: int) -> str:
    return f"batch_req_{batch_id.removeprefix('batch_')}_{position}"


def answered(position: int, request_id: str, custom_id: str, reply: LineReply) -> Result:
    body = msgspec.Raw(reply.body)
    response = {"status_code": reply.status, "request_id": request_id, "body": body}
    text = _line(request_id, custom_id, response, None)
    return Result(position, text, None if reply.failure else reply.usage)


def unanswered(position: int, request_id: str, custom_id: str, code: str, message: str) -> Result:
    error = {"code": code, "message": message}
    return Result(position, _line(request_id, custom_id, None, error), None)


def add(record: BatchRecord, results: Sequence[Result]) -> content.Changes:
    """Count `results` in `record`, and return the values that must be written along with it."""
    if not results:
        return {}
    ended = EndedLines(positions=[result.position for result in results])
    changes: content.Changes = {
        keys.ended(record.batch.id, record.revision): ended.SerializeToString()
    }
    outputs = [result.text for result in results if result.usage is not None]
    errors = [result.text for result in results if result.usage is None]
    for file, texts in ((record.output, outputs), (record.errors, errors)):
        changes |= content.append(file, data := b"".join(texts))
        file.file.size += len(data)
    record.batch.counts.completed += len(outputs)
    record.batch.counts.failed += len(errors)
    total = record.batch.usage
    for result in results:
        for field, tokens in result.usage.ListFields() if result.usage else ():
            setattr(total, field.name, getattr(total, field.name) + tokens)
    return changes


def _line(id: str, custom_id: str, response: object, error: object) -> bytes:
    line = {"id": id, "custom_id": custom_id, "response": response, "error": error}
    return msgspec.json.encode(line) + b"\n"
