"""BatchService: the gRPC handlers for files and batches, and the tasks that run the batches."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable

from control_plane.batches import keys
from control_plane.batches.batches import Batches
from control_plane.batches.content import PAGE_BYTES
from control_plane.batches.context import RunContext
from control_plane.batches.files import Files
from control_plane.batches.runner import Runner
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context, owner_of
from control_plane.services.ingress import Ingress
from control_plane.store.store import Store
from data_plane.access.keys import Access, secret_in
from data_plane.contract.batches import Endpoints
from data_plane.contract.failure import Failure
from data_plane.runtime.background import keep_running
from data_plane.runtime.budget import Charge
from tokenplane.v1 import batch_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED

log = logging.getLogger("tokenplane.batches")

LoadEndpoints = Callable[[], Awaitable[Endpoints]]

_SWEEP_SECONDS, _DRAIN_SECONDS = 300.0, 5.0
# A team's cap when the store is this process's memory.
_MAX_MEMORY_MB = 256
# The share of the memory budget for the lines in flight. Each is held in several forms.
_BUDGET_SHARE = 1 / 16
_TRANSFER_BYTES = 3 * PAGE_BYTES


class BatchService:
    def __init__(
        self,
        plane: ControlPlane,
        access: Access,
        store: Store,
        ingress: Ingress,
        endpoints: LoadEndpoints | None,
    ) -> None:
        self._plane, self._access, self._store = plane, access, store
        self._budget, self._endpoints = ingress.budget, endpoints or _no_endpoints
        table = store.table(keys.TABLE, is_private=True)
        self.files = Files(table, self._max_team_bytes)
        context = RunContext(
            table,
            self.files,
            plane,
            access,
            self._endpoints,
            ingress.max_body_bytes,
            lambda: int(_BUDGET_SHARE * self._budget.limit / max(len(self.runner.runs), 1)),
        )
        self.runner: Runner = Runner(context, store.is_shared)
        self.batches = Batches(table, self.files, self.runner.wake)
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        self._tasks = [asyncio.create_task(keep_running(self.runner.watch, self._sweep))]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await self.runner.stop()
        await self.files.stop()

    async def upload_file(self, context: Context) -> None:
        async def messages() -> AsyncIterator[pb.UploadFileRequest]:
            while isinstance(data := await context.read(), bytes):
                charge.resize(_TRANSFER_BYTES + 3 * len(data))
                yield pb.UploadFileRequest.FromString(data)

        try:
            with contextlib.ExitStack() as cleanup:
                charge = self._charge(context, cleanup)
                file = await self.files.upload(self._owner(context), messages())
        except Failure:
            await _let_client_finish(context)
            raise
        await context.write(pb.UploadFileResponse(file=file).SerializeToString())

    async def list_files(
        self, request: pb.ListFilesRequest, context: Context
    ) -> pb.ListFilesResponse:
        return await self.files.page(self._owner(context), request)

    async def get_file(self, request: pb.GetFileRequest, context: Context) -> pb.GetFileResponse:
        record = await self.files.find(self._owner(context), request.id)
        return pb.GetFileResponse(file=record.file)

    async def download_file(self, request: pb.DownloadFileRequest, context: Context) -> None:
        with contextlib.ExitStack() as cleanup:
            self._charge(context, cleanup)
            async for page in await self.files.download(self._owner(context), request.id):
                await context.write(pb.DownloadFileResponse(data=page))

    async def delete_file(
        self, request: pb.DeleteFileRequest, context: Context
    ) -> pb.DeleteFileResponse:
        await self.files.delete(self._owner(context), request.id)
        return pb.DeleteFileResponse()

    async def create_batch(
        self, request: pb.CreateBatchRequest, context: Context
    ) -> pb.CreateBatchResponse:
        names, secret = (await self._endpoints()).names, secret_in(context.invocation_metadata())
        caller, reference = self._access.client(secret), self._access.reference(secret)
        batch = await self.batches.create(caller, reference, request, names)
        if not self._store.is_durable:
            log.warning("batch %s will be lost at a restart, as the store is in memory", batch.id)
        return pb.CreateBatchResponse(batch=batch)

    async def list_batches(
        self, request: pb.ListBatchesRequest, context: Context
    ) -> pb.ListBatchesResponse:
        return await self.batches.page(self._owner(context), request)

    async def get_batch(self, request: pb.GetBatchRequest, context: Context) -> pb.GetBatchResponse:
        return pb.GetBatchResponse(batch=await self.batches.get(self._owner(context), request.id))

    async def cancel_batch(
        self, request: pb.CancelBatchRequest, context: Context
    ) -> pb.CancelBatchResponse:
        batch = await self.batches.cancel(self._owner(context), request.id)
        return pb.CancelBatchResponse(batch=batch)

    def _owner(self, context: Context) -> str:
        return self._access.client(secret_in(context.invocation_metadata())).owner

    def _charge(self, context: Context, cleanup: contextlib.ExitStack) -> Charge:
        charge = Charge(self._budget, owner_of(context))
        charge.resize(_TRANSFER_BYTES)
        cleanup.callback(charge.resize, 0)
        return charge

    def _max_team_bytes(self) -> int:
        megabytes = self._plane.settings.team_files_mb
        return (megabytes if self._store.is_durable else min(megabytes, _MAX_MEMORY_MB)) << 20

    async def _sweep(self) -> None:
        while True:
            with contextlib.suppress(Failure):  # The store reports its own failures.
                await self.files.sweep()
                await self.batches.sweep()
            await asyncio.sleep(_SWEEP_SECONDS)


async def _let_client_finish(context: Context) -> None:
    """Signal a refusal with the response headers, and wait a moment for the client to stop.

    If a call ends during a write, grpc.aio's client reports an internal error and not the status.
    """
    await context.send_initial_metadata(())
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_DRAIN_SECONDS):
            while isinstance(await context.read(), bytes):
                pass


async def _no_endpoints() -> Endpoints:
    raise Failure(REASON_UNSUPPORTED, "this control plane was built without APIs for batches")
