"""Sends a batch's lines to the queue, a window at a time, and collects their results.

The queue decides when a line runs. The feeder only keeps enough lines there to fill the idle
capacity. A line that is refused for a passing reason goes back to the end of its lane.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable

from control_plane.batches import content, lines, results
from control_plane.batches.context import RunContext
from control_plane.batches.plan import Plan
from control_plane.fleet.registry import Pool
from data_plane.access.callers import Caller
from data_plane.contract.failure import Failure
from data_plane.runtime.large import off_loop_if_large
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.batch_record_pb2 import BatchRecord

_PASSING = (error.REASON_OVER_LIMIT, error.REASON_UNAVAILABLE)
# The job has already retried these, but no client is waiting, so the line can start again.
_INTERRUPTED = (error.REASON_ENGINE_LOST, error.REASON_CANNOT_RESUME)
_MAX_INTERRUPTIONS = 3
_BURST_LINES = 4
_READ_AHEAD_LINES, _READ_AHEAD_BYTES = 64, 256 << 10
_POLL_SECONDS, _MAX_PAUSE_SECONDS = 0.25, 5.0


class _Lane:
    def __init__(self, model: str, positions: Iterable[int]) -> None:
        self.model = model
        self.unsent = deque(positions)
        #: The text of the first few unsent lines, by position.
        self.texts: dict[int, bytes] = {}
        self.in_flight = 0
        self.paused_until = 0.0
        self.waiting_for = ""
        self.changed = asyncio.Event()

    def pause(self, failure: Failure) -> None:
        self.paused_until = time.monotonic() + min(failure.retry_after or 1.0, _MAX_PAUSE_SECONDS)
        self.waiting_for = failure.message[:500]


class Feeder:
    def __init__(
        self,
        context: RunContext,
        record: BatchRecord,
        plan: Plan,
        ended: Container[int],
        may_send: Callable[[], bool],
        on_result: Callable[[results.Result], None],
    ) -> None:
        self._context, self._record, self._plan = context, record, plan
        self._may_send, self._on_result = may_send, on_result
        self._api_key = context.access.delegated(record.key_reference)
        self._lanes = [
            _Lane(model, (position for position in positions if position not in ended))
            for model, positions in plan.lanes.items()
        ]
        #: After a restart the fleet has forgotten a model whose engines are away. Its lines must
        #: then wait, whereas those of a misspelt model fail.
        self.known_models = set(record.known_models)
        self._bytes_in_flight = 0
        self._interruptions = Counter[int]()

    @property
    def in_flight(self) -> int:
        return sum(lane.in_flight for lane in self._lanes)

    @property
    def waiting_for(self) -> str:
        return next((lane.waiting_for for lane in self._lanes if lane.waiting_for), "")

    async def run(self) -> None:
        """Return once every line has a result. Raises Failure if the key or the file is gone."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for lane in self._lanes:
                    tasks.create_task(self._feed(lane, tasks))
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _feed(self, lane: _Lane, tasks: asyncio.TaskGroup) -> None:
        while lane.unsent or lane.in_flight:
            lane.changed.clear()
            caller = self._context.access.client(self._api_key)
            if not self._is_ready(lane, caller):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS):
                        await lane.changed.wait()
            elif not lane.texts:
                await self._read_ahead(lane)
            else:
                position = lane.unsent.popleft()
                lane.in_flight += 1
                self._bytes_in_flight += self._plan.sizes[position]
                tasks.create_task(self._send(lane, position, lane.texts.pop(position)))
                # Yield, so that a line is admitted before the limits are checked again, and so
                # that a burst of lines delays no token for long.
                if caller.limits or not len(lane.unsent) % _BURST_LINES:
                    await asyncio.sleep(0)
        lane.waiting_for = ""

    def _is_ready(self, lane: _Lane, caller: Caller) -> bool:
        """Whether to send the lane's next line now. Also notes what the lane waits for."""
        has_engine = self._has_engine(lane, caller)
        if time.monotonic() < lane.paused_until:
            return False
        limit = self._reached_limit(caller) if lane.unsent else ""
        lane.waiting_for = limit if has_engine else f"the model {lane.model!r} has no ready engine"
        if limit or not lane.unsent or not self._may_send():
            return False
        size = self._bytes_in_flight + self._plan.sizes[lane.unsent[0]]
        return not lane.in_flight or (
            lane.in_flight < self._context.plane.background_window(lane.model)
            and size <= self._context.max_bytes_in_flight()
        )

    def _reached_limit(self, caller: Caller) -> str:
        """Checking first keeps a waiting batch out of its team's count of refused requests."""
        plane = self._context.plane
        for quota in plane.quotas.of(caller):
            for excess in quota.reached(plane.clock.now(), is_background=True):
                return excess.message
        return ""

    def _has_engine(self, lane: _Lane, caller: Caller) -> bool:
        plane = self._context.plane
        try:
            found = plane.catalog.find(lane.model, caller)
        except Failure:
            return lane.model not in self.known_models
        if found is not None:
            self.known_models.add(lane.model)
        return plane.routing.is_ready(found) if isinstance(found, Pool) else found is not None

    async def _read_ahead(self, lane: _Lane) -> None:
        parts: dict[int, range] = {}
        room = _READ_AHEAD_BYTES
        for position in itertools.islice(lane.unsent, _READ_AHEAD_LINES):
            offset, size = self._plan.offsets[position], self._plan.sizes[position]
            if (room := room - size) < 0 and parts:
                break
            parts[position] = range(offset, offset + size)
        try:
            table, file = self._context.table, self._record.input
            texts = await content.read_parts(table, file, list(parts.values()))
            lane.texts = dict(zip(parts, texts, strict=True))
        except Failure as failure:
            if failure.reason != error.REASON_UNAVAILABLE:
                raise
            lane.pause(failure)

    async def _send(self, lane: _Lane, position: int, text: bytes) -> None:
        batch, endpoints = self._record.batch, await self._context.endpoints()
        line = await off_loop_if_large(len(text), lines.parse, text, batch.endpoint)
        del text
        request_id = results.request_id_of(batch.id, position)
        reply = await endpoints.answer(batch.endpoint, line.body, self._api_key, request_id)
        if reply.failure:
            self._context.access.client(self._api_key)  # A revoked key is not the line's fault.
            if self._should_repeat(lane, position, reply.failure):
                lane.unsent.append(position)
                lane.pause(reply.failure)
                self._leave(lane, position)
                return
        self._on_result(results.answered(position, request_id, line.custom_id, reply))
        self._leave(lane, position)

    def _should_repeat(self, lane: _Lane, position: int, failure: Failure) -> bool:
        if failure.reason in _INTERRUPTED:
            self._interruptions[position] += 1
            return self._interruptions[position] < _MAX_INTERRUPTIONS
        if failure.reason == error.REASON_UNKNOWN_MODEL:
            return bool(lane.model) and lane.model in self.known_models
        return failure.reason in _PASSING

    def _leave(self, lane: _Lane, position: int) -> None:
        lane.in_flight -= 1
        self._bytes_in_flight -= self._plan.sizes[position]
        lane.changed.set()
