"""The embedded engine's implementation of the SDK interface, including loading its weights."""

import asyncio
import concurrent.futures
import gc
import logging
import threading
from pathlib import Path

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure, StartupError
from data_plane.embedded.files import fetch_model
from data_plane.embedded.model import Model
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.embedded.transfer import KvServer, fetching_methods
from data_plane.embedded.worker import Worker
from data_plane.runtime.allocator import trim_heap
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine, Report
from data_plane.sdk.settings import LinkSettings
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import REACH_INSIDE_CALLS, ROLE_PREFILL, Abilities, Profile

log = logging.getLogger("tokenplane.embedded")

_CAPACITY = 32


class EmbeddedEngine(Engine):
    _report: Report

    def __init__(self, settings: EmbeddedSettings, link: LinkSettings, access: Access) -> None:
        self._settings = settings
        self._link = link
        self._access = access
        self._source = settings.model
        self._profile = Profile(
            kind="embedded",
            capacity=_CAPACITY,
            abilities=Abilities(
                resumes=True, reach=REACH_INSIDE_CALLS, reports_cache=True, works_alone=True
            ),
        )
        self._profile.models.add(name=settings.model)
        self._model: Model | None = None
        # None while the weights are unloaded.
        self.worker: Worker | None = None
        # Set only on a prefill engine.
        self.kv_server: KvServer | None = None

    async def describe(self) -> Profile:
        if self._link.role == "prefill":
            self.kv_server = KvServer(self._access)
            self._profile.transfers.append(await self.kv_server.start(self._settings.kv_address))
        elif self._link.role == "decode":
            self._profile.transfers.extend(fetching_methods())
        await self._load(await _fetch(self._source, refresh=False))
        return self._profile

    async def watch(self, report: Report) -> None:
        self._report = report
        self._start_worker()

    async def generate(self, attempt: Attempt) -> None:
        if attempt.request.count_tokens:
            await self._require_worker().count(attempt)
        elif self.kv_server and attempt.start.leg.role == ROLE_PREFILL:
            await self._require_worker().prefill(attempt, self.kv_server)
        else:
            await self._require_worker().answer(attempt)

    async def check(self) -> None:
        await self._require_worker().check()

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        if self.kv_server:
            self.kv_server.release(ticket)
        return True

    async def clear_cache(self) -> None:
        if self.worker:
            self.worker.pool.clear()

    async def clear_weights(self) -> None:
        await self._unload()
        await asyncio.to_thread(_return_memory)

    async def update_weights(self, source: str) -> None:
        source = source or self._source
        try:
            folder = await _fetch(source, refresh=True)
        except StartupError as problem:
            raise Failure.invalid(str(problem), "source") from None
        await self.clear_weights()
        try:
            await self._load(folder)
        except StartupError as problem:
            raise Failure(REASON_ENGINE_FAILED, str(problem)) from None
        self._source = source
        self._start_worker()
        self._report.profile(self._profile)

    async def close(self) -> None:
        await self._unload()
        if self.kv_server:
            await self.kv_server.stop()

    def _require_worker(self) -> Worker:
        if self.worker is None:
            raise Failure(REASON_BUSY, "the engine's weights are not loaded")
        return self.worker

    async def _load(self, folder: Path) -> None:
        self._model = await asyncio.to_thread(Model, folder, self._settings)
        self._profile.models[0].context_limit = self._model.context
        self._profile.models[0].weights_identity = f"xxh3:{self._model.fingerprint}"
        log.info("loaded %s, with a context of %d tokens", folder, self._model.context)

    def _start_worker(self) -> None:
        if self._model:
            chunk = self._settings.prefill_chunk
            self.worker = Worker(self._model, chunk, self._access, self._report)

    async def _unload(self) -> None:
        worker, self.worker, self._model = self.worker, None, None
        if self.kv_server:
            self.kv_server.held.clear()
        if worker:
            await worker.stop()


async def _fetch(source: str, refresh: bool) -> Path:
    """Fetch in a daemon thread, since a download cannot be cancelled and must not delay exit."""
    folder: concurrent.futures.Future[Path] = concurrent.futures.Future()
    folder.set_running_or_notify_cancel()

    def fetch() -> None:
        try:
            folder.set_result(fetch_model(source, refresh))
        except Exception as problem:
            folder.set_exception(problem)

    threading.Thread(target=fetch, daemon=True).start()
    return await asyncio.wrap_future(folder)


def _return_memory() -> None:
    """Return the freed weights' memory to the operating system. glibc would otherwise keep it."""
    gc.collect()
    trim_heap()
