"""KV hand-off on llama.cpp: one server saves a slot to a file, and the other restores it.

The file includes the slot's tokens, which the server compares with the prompt. A wrong or missing
file therefore costs time, but never changes the answer.
"""

import asyncio
import itertools
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import xxhash

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.handoff.shared import KvConnector, Prefilled
from data_plane.sidecar.handoff.support import HandOff
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.request import UpstreamRequest
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.engine_pb2 import Leg

log = logging.getLogger("tokenplane.sidecar")


class Slots(KvConnector):
    name = "slots"

    def __init__(self, requests: RequestFormat, replies: ReplyFormat) -> None:
        super().__init__(requests, replies)
        # LIFO, since the most recently used slot is the likeliest to hold the next prompt's prefix.
        self._free = asyncio.LifoQueue[int]()
        for slot in range(max(self.discovery.capacity, 1)):
            self._free.put_nowait(slot)
        self._files: set[str] = set()

    async def prefill(self, request: UpstreamRequest, leg: Leg) -> Prefilled:
        async with self._slot() as slot:
            counts = self.usage_of(await self.one_token(request, {"id_slot": slot}))
            ticket, saved = {"filename": self._take_file()}, {}
            try:
                saved = await self.upstream.try_post(f"/slots/{slot}?action=save", ticket)
            finally:
                if not saved:
                    await self.release([ticket], picked_up=False)
        if not saved:
            log.warning("the engine did not save its slot: start it with --slot-save-path")
        return Prefilled(ticket if saved else None, counts)

    @asynccontextmanager
    async def decode(
        self, attempt: Attempt, request: UpstreamRequest, leg: Leg, ticket: Object | None
    ) -> AsyncIterator[None]:
        async with self._slot() as slot:
            route = f"/slots/{slot}?action=restore"
            if restored := await self.upstream.try_post(route, ticket) if ticket else None:
                attempt.ending.kv_bytes += uint32_or_zero(restored.get("n_read"))
            else:
                attempt.ending.kv_failed = True
            request.body["id_slot"] = slot
            yield

    async def release(self, tickets: list[Object], picked_up: bool) -> bool:
        names = [ticket["filename"] for ticket in tickets]
        try:
            if folder := self.upstream.settings.slot_save_path:
                for name in names:
                    await asyncio.to_thread(Path(folder, name).unlink, missing_ok=True)
        except OSError as problem:
            log.warning("cannot delete a slot file: %s", problem)
            return False
        finally:
            self._files.difference_update(names)
        return True

    def _take_file(self) -> str:
        """Reserve a file name. The server cannot delete files, so reuse bounds the disk usage."""
        engine = xxhash.xxh64_hexdigest(self.upstream.address.engine_name.encode())
        names = (f"tokenplane-{engine}-{number}.kv" for number in itertools.count())
        self._files.add(name := next(name for name in names if name not in self._files))
        return name

    @asynccontextmanager
    async def _slot(self) -> AsyncIterator[int]:
        slot = await self._free.get()
        try:
            yield slot
        finally:
            self._free.put_nowait(slot)


class LlamaCppHandOff(HandOff):
    connectors = (Slots,)
