"""InferenceService's gRPC handlers."""

import asyncio
import uuid
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import cast
from urllib.parse import quote

from control_plane.services.direct import DirectInference
from control_plane.services.handlers import Context, owner_of
from control_plane.services.ingress import Ingress
from control_plane.services.multiplex import Multiplex
from data_plane.access.keys import secret_in
from data_plane.codec.limits import KEPT_COPIES, item_bytes
from data_plane.contract.deltas import as_output
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import RequestHandle
from data_plane.contract.limits import limit_headers
from data_plane.contract.requests import generation_of
from data_plane.contract.steering import STEERING
from data_plane.runtime.budget import IN_FLIGHT_BYTES, Budget, Charge
from tokenplane.v1.error_pb2 import REASON_CANCELLED
from tokenplane.v1.inference_pb2 import (
    GetStatusRequest,
    GetStatusResponse,
    ListModelsRequest,
    ListModelsResponse,
)
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# Backpressure: a request is paused when this much output is unread, and cancelled if the unread
# output still reaches the second limit.
_PAUSE_BYTES = 64 << 10
_CANCEL_BYTES = 64 << 20
_OUTPUT_OVERHEAD_BYTES = 200


class InferenceService:
    def __init__(self, inference: DirectInference, ingress: Ingress) -> None:
        self._inference = inference
        self._ingress = ingress
        self.multiplexes: set[Multiplex] = set()
        self._stopping = False

    async def _unary(self, request: Request, context: Context) -> Output:
        (whole,) = [output async for output in self._outputs(request, context)]
        return whole

    async def _stream(self, request: Request, context: Context) -> None:
        request.stream = generation_of(request).stream_options.include_usage = True
        async with aclosing(self._outputs(request, context)) as outputs:
            async for output in outputs:
                await context.write(output)

    chat = complete = embed = _unary
    stream_chat = stream_complete = _stream

    async def list_models(self, _: ListModelsRequest, context: Context) -> ListModelsResponse:
        caller = self._inference.access.facade(secret_in(context.invocation_metadata()))
        catalog = self._inference.plane.catalog
        return ListModelsResponse(
            models=catalog.models(caller), default_model=catalog.default_for(caller)
        )

    async def get_status(self, _: GetStatusRequest, context: Context) -> GetStatusResponse:
        return await self._inference.status()

    async def multiplex(self, context: Context) -> None:
        api_key = secret_in(context.invocation_metadata())
        # Otherwise an error races the first frame to send the headers, and gRPC drops the error.
        await context.send_initial_metadata(())
        multiplex = Multiplex(self._inference, api_key, self._ingress)
        self.multiplexes.add(multiplex)
        if self._stopping:
            multiplex.announce_stop()
        try:
            await multiplex.run(context)
        finally:
            self.multiplexes.remove(multiplex)

    def announce_stop(self) -> None:
        self._stopping = True
        for multiplex in self.multiplexes:
            multiplex.announce_stop()

    async def _outputs(self, request: Request, context: Context) -> AsyncGenerator[Output, None]:
        _read_metadata(request, context, self._ingress.forwarded)
        buffer, charge = (
            _OutputBuffer(request.stream, self._ingress.budget),
            Charge(self._ingress.budget, owner_of(context)),
        )
        charge.resize(KEPT_COPIES * item_bytes(request))
        call = buffer.call = self._inference.start(
            request, secret_in(context.invocation_metadata()), buffer
        )
        try:
            if origin := await buffer.origin():
                await context.send_initial_metadata(_reply_metadata(request, origin))
            async for output in buffer:
                if origin:
                    output.origin.CopyFrom(origin)
                    origin = None
                yield output
        finally:
            call.cancel()
            charge.resize(0)
            self._ingress.budget.clear_unsent(buffer)


class _OutputBuffer:
    """Buffers a request's output, which the gRPC handler reads at its client's pace."""

    def __init__(self, streamed: bool, budget: Budget) -> None:
        self._streamed, self._budget = streamed, budget
        self.call: RequestHandle | None = None
        self._origin: Origin | None = None
        self._outputs: deque[Output] = deque()
        self._end: End | None = None
        self._bytes = 0
        self._has_usage = False
        self._changed = asyncio.Event()

    def queued(self, is_queued: bool) -> None:
        """Nothing to do: gRPC's own pings keep the connection alive during a wait."""

    def accepted(self, origin: Origin) -> None:
        self._origin = origin
        self._changed.set()

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self.output(as_output(text, token_id, kind))

    def output(self, output: Output) -> None:
        output.template = False
        self._has_usage |= bool(output.usage.total_tokens)
        unread = self._bytes
        self._outputs.append(output)
        self._bytes += output.ByteSize() + _OUTPUT_OVERHEAD_BYTES
        self._changed.set()
        if self.call and unread > _CANCEL_BYTES:
            self._cut_off()
        elif self.call and unread > _PAUSE_BYTES:
            self.call.pause()
            self._budget.set_unsent(self, self._bytes + IN_FLIGHT_BYTES, self._cut_off)

    def _cut_off(self) -> None:
        cast(RequestHandle, self.call).cancel()
        self._outputs.clear()
        self._budget.clear_unsent(self)
        self._end = Failure(REASON_CANCELLED, "the client fell too far unread").end()

    def end(self, end: End) -> None:
        if end.HasField("usage") and not self._has_usage:
            if self._streamed or not self._outputs:
                self._outputs.append(Output())
            self._outputs[-1].usage.MergeFrom(end.usage)
        self._end = end
        self._changed.set()

    async def origin(self) -> Origin | None:
        await self._changed.wait()
        return self._origin

    async def __aiter__(self) -> AsyncIterator[Output]:
        while True:
            while self._outputs:
                yield self._outputs.popleft()
            if self._end is not None:
                if failure := failure_of(self._end):
                    raise failure
                return
            self._bytes = 0
            self._budget.clear_unsent(self)
            cast(RequestHandle, self.call).unpause()
            self._changed.clear()
            await self._changed.wait()


def _read_metadata(request: Request, context: Context, forwarded: frozenset[str]) -> None:
    values = {key: str(value) for key, value in context.invocation_metadata() or ()}
    request.request_id = values.get("x-request-id", "")[:256] or uuid.uuid4().hex
    for name in forwarded & values.keys():
        request.forwarded_headers[name] = values[name]
    for name, steering in STEERING.items():
        if value := values.get(name):
            steering.apply(request, value)
    if (seconds := context.time_remaining()) is not None:
        left = int(min(seconds, 1e9) * 1000)
        if not request.HasField("timeout") or left < request.timeout.ToMilliseconds():
            request.timeout.FromMilliseconds(left)


def _reply_metadata(request: Request, origin: Origin) -> tuple[tuple[str, str], ...]:
    values = {
        "x-request-id": request.request_id,
        "x-tokenplane-engine": origin.engine,
        "x-tokenplane-model": origin.model,
        "x-tokenplane-weights-version": origin.weights_version,
        **dict(limit_headers(origin.limits)),
    }
    return tuple((key, quote(value, safe=":/@=+,")) for key, value in values.items() if value)
