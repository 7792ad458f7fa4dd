"""The /v1/files and /v1/batches routes, which call BatchService."""

import contextlib
from collections.abc import AsyncIterator, Iterator

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from data_plane.apis.multipart import FORM
from data_plane.codec.jsontext import JSON, Object, dump
from data_plane.contract.failure import Failure
from data_plane.facade.batches.client import BatchClient, Channels
from data_plane.facade.batches.objects import batch_object, creation_of, file_object, list_object
from data_plane.facade.batches.upload import MESSAGE_BYTES, upload_messages
from data_plane.facade.bodies import read_body
from data_plane.facade.guard import Guard
from data_plane.facade.incoming import headers_of, owner_of
from data_plane.facade.openapi import json_body
from data_plane.runtime.budget import Budget, Charge
from tokenplane.v1 import batch_pb2 as pb

_MAX_CREATION_BYTES = 256 << 10
_UPLOAD_FIELDS = {
    "file": {"type": "string", "format": "binary"},
    "purpose": {"type": "string", "enum": ["batch"]},
}
_UPLOAD_SCHEMA = {"type": "object", "properties": _UPLOAD_FIELDS, "required": list(_UPLOAD_FIELDS)}
_UPLOAD_BODY = {"requestBody": {"required": True, "content": {FORM: {"schema": _UPLOAD_SCHEMA}}}}
_CREATION_BODY = json_body(
    {},
    {"input_file_id": "file-...", "endpoint": "/v1/chat/completions", "completion_window": "24h"},
)


def batch_routes(channels: Channels, guard: Guard, budget: Budget) -> APIRouter:
    router = APIRouter(tags=["Batches"])

    def client(request: Request) -> BatchClient:
        return BatchClient(channels, guard.client(request.scope))

    @contextlib.contextmanager
    def charged(request: Request, size: int) -> Iterator[Charge]:
        charge = Charge(budget, owner_of(headers_of(request.scope)))
        charge.resize(size)
        try:
            yield charge
        finally:
            charge.resize(0)

    @router.post("/v1/files", openapi_extra=_UPLOAD_BODY)
    async def upload_file(request: Request) -> Response:
        """Upload a JSONL file of requests."""
        service = client(request)
        with charged(request, 3 * MESSAGE_BYTES):
            file = await service.upload(upload_messages(request.scope, request.receive))
        return _json(file_object(file))

    @router.get("/v1/files")
    async def list_files(
        request: Request, purpose: str = "", after: str = "", limit: str = "", order: str = "desc"
    ) -> Response:
        """List the team's files."""
        service, size = client(request), _page_size(limit, default=10_000, maximum=10_000)
        if order not in ("asc", "desc"):
            raise Failure.invalid("order must be asc or desc", "order")
        query = pb.ListFilesRequest(
            purpose=purpose, after=after, limit=size, ascending=order == "asc"
        )
        pages = await service.call_all("ListFiles", query)
        files = [file_object(file) for page in pages for file in page.files]
        return _json(list_object(files, size, any(x.has_more for x in pages), query.ascending))

    @router.get("/v1/files/{id}")
    async def get_file(request: Request, id: str) -> Response:
        """Describe a file."""
        reply = await client(request).call("GetFile", pb.GetFileRequest(id=id))
        return _json(file_object(reply.file))

    @router.get("/v1/files/{id}/content")
    async def download_file(request: Request, id: str) -> Response:
        """Download a file."""
        file, pages = await client(request).download(id)
        first = await anext(pages, b"")  # An error up to here still gets its status code.

        async def content() -> AsyncIterator[bytes]:
            yield first
            async for page in pages:
                yield page

        # With the length, a client can tell that a download broke off.
        headers = {"content-length": str(file.size), "x-content-type-options": "nosniff"}
        return StreamingResponse(content(), headers=headers, media_type="application/octet-stream")

    @router.delete("/v1/files/{id}")
    async def delete_file(request: Request, id: str) -> Response:
        """Delete a file."""
        await client(request).call("DeleteFile", pb.DeleteFileRequest(id=id))
        return _json({"id": id, "object": "file", "deleted": True})

    @router.post("/v1/batches", openapi_extra=_CREATION_BODY)
    async def create_batch(request: Request) -> Response:
        """Run a file of requests on capacity that other requests do not use."""
        service, headers = client(request), headers_of(request.scope)
        with charged(request, 0) as charge:
            body = await read_body(headers, request.receive, _MAX_CREATION_BYTES, charge)
            reply = await service.call("CreateBatch", creation_of(body))
        return _json(batch_object(reply.batch))

    @router.get("/v1/batches")
    async def list_batches(request: Request, after: str = "", limit: str = "") -> Response:
        """List the team's batches, newest first."""
        service, size = client(request), _page_size(limit, default=20, maximum=100)
        pages = await service.call_all(
            "ListBatches", pb.ListBatchesRequest(after=after, limit=size)
        )
        batches = [batch_object(batch) for page in pages for batch in page.batches]
        return _json(list_object(batches, size, any(x.has_more for x in pages), ascending=False))

    @router.get("/v1/batches/{id}")
    async def get_batch(request: Request, id: str) -> Response:
        """Return a batch's status and counts."""
        reply = await client(request).call("GetBatch", pb.GetBatchRequest(id=id))
        return _json(batch_object(reply.batch))

    @router.post("/v1/batches/{id}/cancel")
    async def cancel_batch(request: Request, id: str) -> Response:
        """Cancel a batch. Its results so far are kept."""
        reply = await client(request).call("CancelBatch", pb.CancelBatchRequest(id=id))
        return _json(batch_object(reply.batch))

    return router


def _page_size(given: str, default: int, maximum: int) -> int:
    if not given:
        return default
    if not (given.isdecimal() and len(given) < 10 and 1 <= int(given) <= maximum):
        raise Failure.invalid(f"limit must be from 1 to {maximum}", "limit")
    return int(given)


def _json(value: Object) -> Response:
    return Response(dump(value), media_type=JSON)
