"""The Files API, through OpenAI's SDK and over gRPC."""

import asyncio
import random
import time
from types import SimpleNamespace

import aiohttp
import grpc
import openai
import pytest

from control_plane.batches import files
from data_plane.facade.connection import Connection
from tests.batches.rig import CHAT, User, jsonl
from tests.harness.waiting import until
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1.batch_pb2_grpc import BatchServiceStub

FORM_HEAD = b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\n'


async def is_empty(table):
    return not await table.keys()


async def begin_upload(fleet, length, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", fleet.url.rpartition(":")[2])
    writer.write(
        b"POST /v1/files HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n"
        b"content-type: multipart/form-data; boundary=b\r\n\r\n%b" % (length, FORM_HEAD + data)
    )
    return reader, writer


@pytest.mark.parametrize("transport", ["direct", "grpc"])
async def test_a_file_is_stored_listed_read_and_deleted(start, transport):
    fleet = await start()
    sdk = (await fleet.user(transport=transport)).sdk
    content = random.Random(0).randbytes(2_500_000)
    large = await sdk.files.create(file=("größe.jsonl", content), purpose="batch")
    expiry = {"anchor": "created_at", "seconds": 3600}
    empty = await sdk.files.create(file=("empty", b""), purpose="batch", expires_after=expiry)

    assert (large.bytes, large.filename, large.purpose) == (len(content), "größe.jsonl", "batch")
    assert [x.expires_at - x.created_at for x in (large, empty)] == [30 * 86_400, 3600]
    assert await sdk.files.wait_for_processing(large.id) == large
    assert (await sdk.files.content(large.id)).content == content
    assert (await sdk.files.content(empty.id)).content == b""
    assert [x async for x in sdk.files.list(limit=1)] == [empty, large]
    assert [x async for x in sdk.files.list(limit=1, order="asc")] == [large, empty]
    assert not (await sdk.files.list(purpose="batch_output")).data

    for file in large, empty:
        assert (await sdk.files.delete(file.id)).deleted
    for call in sdk.files.retrieve, sdk.files.content, sdk.files.delete:
        with pytest.raises(openai.NotFoundError):
            await call(large.id)
    await until(lambda: is_empty(fleet.table))


async def test_an_invalid_upload_is_refused_and_leaves_nothing(start):
    fleet = await start()
    user = await fleet.user()
    with pytest.raises(openai.BadRequestError, match="purpose must be 'batch'"):
        await user.sdk.files.create(file=("f", b"x" * 1_500_000), purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="expires_after must be from 3600"):
        await user.upload(b"x", expires_after={"anchor": "created_at", "seconds": 5})
    form = {"content-type": "multipart/form-data; boundary=b"}
    for body, headers, words in (
        (b"{}", {}, "multipart/form-data"),
        (b"--b\r\nno header\r\n", form, "malformed"),
        (FORM_HEAD + b"cut off", form, "incomplete"),
        (FORM_HEAD.replace(b'"file"', b'"other"') + b"x\r\n--b--\r\n", form, "no field `file`"),
        (FORM_HEAD.replace(b'"file"', b'"other"') + b"x" * 100_000, form, "too large"),
    ):
        url = f"{fleet.url}/v1/files"
        async with aiohttp.request("POST", url, data=body, headers=headers) as reply:
            assert reply.status == 400 and words in (await reply.json())["error"]["message"]
    _, writer = await begin_upload(fleet, 9_000_000, b"x" * 3_000_000)
    await until(lambda: fleet.table.keys("content/"))
    assert not (await user.sdk.files.list()).data
    writer.close()
    await until(lambda: is_empty(fleet.table))


async def test_a_file_over_the_limit_is_refused_before_it_is_sent(start):
    fleet = await start()
    await fleet.user()
    reader, writer = await begin_upload(fleet, 201 << 20, b"")
    reply = await reader.readuntil(b"}}")
    assert reply.startswith(b"HTTP/1.1 413") and b"200 MB" in reply
    writer.close()


async def test_each_team_has_its_own_files_batches_and_cap(start):
    fleet = await start(api_key=("name=a,key=ka", "name=b,key=kb"), team_files_mb=2)
    a, b = await fleet.user("ka"), await fleet.user("kb")
    batch, _, _ = await a.run(["one"])
    for call, id in (
        *((x, batch.output_file_id) for x in (b.sdk.files.content, b.sdk.files.delete)),
        *((x, batch.id) for x in (b.sdk.batches.retrieve, b.sdk.batches.cancel)),
    ):
        with pytest.raises(openai.NotFoundError):
            await call(id)
    with pytest.raises(openai.NotFoundError):
        await b.sdk.batches.create(
            input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
        )
    assert not (await b.sdk.files.list()).data and not (await b.sdk.batches.list()).data
    with pytest.raises(openai.AuthenticationError):
        await (await fleet.user("wrong")).upload(b"x")

    large = await a.upload(content := b"x" * 1_500_000)
    for repeats in range(1, 9):  # The refusal arrives at different points of the upload.
        with pytest.raises(openai.APIStatusError, match=r"413.*--team-files-mb"):
            await a.upload(content * repeats)
    await b.upload(content)
    await a.sdk.files.delete(large.id)
    await a.upload(content)


async def test_expired_files_and_abandoned_uploads_are_erased(start, monkeypatch):
    fleet = await start()
    user = await fleet.user()
    brief = await user.upload(b"x", expires_after={"anchor": "created_at", "seconds": 3600})
    kept = await user.upload(b"y")
    _, writer = await begin_upload(fleet, 9_000_000, b"x" * 1_500_000)

    async def has_written():
        return len(await fleet.table.keys("content/")) > 2

    await until(has_written)
    monkeypatch.setattr(files, "time", SimpleNamespace(time=lambda: time.time() + 3601))
    with pytest.raises(openai.NotFoundError):
        await user.sdk.files.retrieve(brief.id)
    await fleet.server.batches.files.sweep()
    assert all(kept.id in key for key in await fleet.table.keys())
    assert (await user.sdk.files.content(kept.id)).content == b"y"
    writer.close()


async def test_a_facade_finds_files_on_replicas_that_share_no_store(start):
    first, second = await start(), await start()
    batches = [await (await fleet.user()).submit(["one"]) for fleet in (first, second)]
    user = User(await first.facade(await first.remote(second)))
    async with user.sdk:
        assert [x.id async for x in user.sdk.batches.list(limit=1)] == [x.id for x in batches[::-1]]
        for batch in batches:
            again = await user.sdk.batches.create(
                input_file_id=batch.input_file_id, endpoint=CHAT, completion_window="24h"
            )
            assert list((await user.ended(again))[1]) == ["one"]


async def test_the_typed_grpc_methods(start):
    stub = BatchServiceStub((await start()).channel)
    content = jsonl(["one", "two"])
    pieces = [
        pb.UploadFileRequest(filename="in.jsonl", purpose="batch", data=content[:10]),
        pb.UploadFileRequest(data=content[10:], finish=True),
    ]
    with pytest.raises(grpc.aio.AioRpcError, match="finish"):
        await stub.UploadFile(iter(pieces[:1]))
    file = (await stub.UploadFile(iter(pieces))).file
    assert list((await stub.ListFiles(pb.ListFilesRequest())).files) == [file]
    created = await stub.CreateBatch(pb.CreateBatchRequest(input_file_id=file.id, endpoint=CHAT))

    async def completed():
        batch = (await stub.GetBatch(pb.GetBatchRequest(id=created.batch.id))).batch
        return batch.state == pb.BATCH_STATE_COMPLETED and batch

    batch = await until(completed)
    assert batch.counts == pb.BatchCounts(total=2, completed=2)
    download = stub.DownloadFile(pb.DownloadFileRequest(id=batch.output_file_id))
    assert b"".join([piece.data async for piece in download]).count(b'"status_code":200') == 2


async def test_a_file_can_be_deleted_from_a_full_store(start, monkeypatch):
    fleet = await start()
    user, backend = await fleet.user(), fleet.server.store.backend
    file, commit = await user.upload(b"x"), backend.commit

    async def only_deletions(write):
        if any(value is not None for value in write.changes.values()):
            raise backend.failed("write", "it is full")
        return await commit(write)

    monkeypatch.setattr(backend, "commit", only_deletions)
    with pytest.raises(openai.InternalServerError, match="it is full"):
        await user.upload(b"y")
    await user.sdk.files.delete(file.id)
    assert await is_empty(fleet.table)


async def test_the_body_timeout_restarts_while_an_upload_advances(start, monkeypatch):
    fleet = await start()
    fleet.url = await fleet.facade()
    seen, enforce = set(), Connection.enforce

    def note(connection, now, settings):
        seen.add(connection._waiting_for())
        enforce(connection, now, settings)

    monkeypatch.setattr(Connection, "enforce", note)
    _, writer = await begin_upload(fleet, 9_000_000, b"x" * 1_500_000)
    await until(lambda: any(x and x[0] == "body" and x[1] > 1_000_000 for x in seen))
    writer.close()
