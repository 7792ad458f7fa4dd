"""Direct KV transfer from an embedded prefill engine to an embedded decode engine.

The prefill engine holds a prompt's KV under a random, single-use ticket. The control plane passes
the ticket to the decode engine, which streams the KV from the prefill engine over gRPC.
"""

import asyncio
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple, cast

import grpc
import numpy as np

from data_plane.access.keys import Access, bearer, secret_in
from data_plane.contract.failure import Failure
from data_plane.embedded.config import Config, Floats
from data_plane.embedded.job import Sequence
from data_plane.embedded.kv import Kv, KvPool
from data_plane.wire import channels
from tokenplane.v1 import kv_pb2_grpc
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_NOT_FOUND, REASON_TIMEOUT
from tokenplane.v1.kv_pb2 import FetchRequest, FetchResponse
from tokenplane.v1.profile_pb2 import Transfer

_METHOD = "embedded"
_CHUNK_BYTES = 1 << 20
_REQUEST_BYTES = 1 << 16
_IDLE_SECONDS = 10.0


class Held(NamedTuple):
    """KV that was prefilled and is waiting for a decode engine to fetch it."""

    layout: str
    kvs: list[Kv]
    free: Callable[[], None]


def fetching_methods() -> list[Transfer]:
    """Return a decode engine's transfer methods: by address, or by Unix socket on its own host."""
    return [Transfer(method=_METHOD), Transfer(method=_local_method())]


class KvServer(kv_pb2_grpc.KvServiceServicer):
    """The prefill engine's gRPC server for KV transfers."""

    def __init__(self, access: Access) -> None:
        # Keyed by ticket.
        self.held: dict[bytes, Held] = {}
        self._access = access
        self._server = channels.new_server(_REQUEST_BYTES)
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    async def start(self, address: str) -> Transfer:
        """Listen at `address`, or on a private unix socket. Raises StartupError."""
        method, host = _METHOD, ""
        if not address:
            self._folder = tempfile.TemporaryDirectory(prefix="tokenplane-")
            method, address = _local_method(), f"unix:{self._folder.name}/kv"
        elif not address.startswith("unix:"):
            host, _ = channels.split_address(address)
            self._access.require(host, "engine_secret")
        kv_pb2_grpc.add_KvServiceServicer_to_server(self, self._server)
        port = channels.listen(self._server, address, self._access, "--kv-address")
        await self._server.start()
        if host in ("0.0.0.0", "::"):
            host = socket.gethostname()
        contact = channels.join_address(host, port) if host else address
        return Transfer(method=method, contact=contact)

    async def stop(self) -> None:
        await self._server.stop(None)
        if self._folder:
            self._folder.cleanup()

    def release(self, ticket: bytes) -> None:
        if held := self.held.pop(ticket, None):
            held.free()

    async def Fetch(
        self,
        request: FetchRequest,
        context: grpc.aio.ServicerContext[FetchRequest, FetchResponse],
    ) -> AsyncIterator[FetchResponse]:
        try:
            self._access.engine(secret_in(context.invocation_metadata()))
            parts = self._redeem(request)
        except Failure as failure:
            await failure.abort(context)
        for number, (tokens, array) in enumerate(parts):
            step = max(_CHUNK_BYTES // array[..., :1, :].nbytes, 1)
            # The decode engine recomputes the last token, because it needs its logits.
            length = len(tokens) - 1
            yield FetchResponse(sequence=number, token_ids=tokens[:length])
            for start in range(0, length, step):
                chunk = array[..., start : min(start + step, length), :]
                yield FetchResponse(sequence=number, data=chunk.tobytes())

    def _redeem(self, request: FetchRequest) -> list[tuple[list[int], Floats]]:
        """Redeem a ticket. The KV can be released before it is sent, because it is append-only."""
        if (held := self.held.get(request.ticket)) is None:
            raise Failure(REASON_NOT_FOUND, "the ticket is unknown, used or expired")
        parts = [(kv.tokens.tolist(), kv.array) for kv in held.kvs]
        self.release(request.ticket)
        if request.layout != held.layout:
            raise Failure.invalid("the two engines differ in their model, weights or KV layout")
        return parts


class KvFetch:
    """The decode engine's side of one KV transfer."""

    def __init__(self, sequences: list[Sequence], pool: KvPool, config: Config) -> None:
        #: The bytes of KV received so far.
        self.received = 0
        self._sequences = sequences
        self._pool = pool
        self._config = config

    async def run(self, leg: Leg, layout: str, access: Access) -> None:
        """Fetch each sequence's KV. After a Failure, the KV received so far is still valid."""
        async with channels.open_channel(leg.partner, access) as channel:
            stub = cast("kv_pb2_grpc.KvServiceAsyncStub", kv_pb2_grpc.KvServiceStub(channel))
            call = stub.Fetch(
                FetchRequest(ticket=leg.ticket, layout=layout),
                metadata=bearer(access.settings.engine_secret),
            )
            try:
                async with asyncio.timeout(_IDLE_SECONDS) as idle:
                    async for chunk in call:
                        self._take(chunk)
                        idle.reschedule(asyncio.get_running_loop().time() + _IDLE_SECONDS)
            except grpc.aio.AioRpcError as failed:
                raise Failure.from_call(failed) from None
            except TimeoutError:
                raise Failure(REASON_TIMEOUT, "the prefill engine stopped sending KV") from None
        if any(each.kv is None or len(each.kv) < len(each) - 1 for each in self._sequences):
            raise Failure(REASON_ENGINE_FAILED, "the prefill engine sent incomplete KV")

    def _take(self, chunk: FetchResponse) -> None:
        if chunk.sequence >= len(self._sequences):
            raise Failure(REASON_ENGINE_FAILED, "the prefill engine's prompts do not match")
        sequence = self._sequences[chunk.sequence]
        tokens = sequence.tokens[:-1]
        if (kv := sequence.kv) is None:
            if list(chunk.token_ids) != tokens:
                raise Failure(REASON_ENGINE_FAILED, "the prefill engine's prompts do not match")
            kv = self._pool.new(sequence.job.salt)
            if not self._pool.claim(kv, len(sequence)):
                raise Failure(REASON_ENGINE_FAILED, "the KV memory is full")
            sequence.kv, kv.array = kv, self._pool.new_array(kv.capacity)
        data, start = chunk.data, len(kv)
        count, rest = divmod(len(data), self._config.kv_bytes_per_token)
        if rest or start + count > len(tokens):
            raise Failure(REASON_ENGINE_FAILED, "the prefill engine sent KV of the wrong size")
        values = np.frombuffer(data, np.float32).reshape(self._config.kv_shape(count))
        kv.array[..., start : start + count, :] = values
        kv.extend(tokens[start : start + count])
        self.received += len(data)


def _local_method() -> str:
    """Return a per-host method name, so that only engines on one host pair over a Unix socket."""
    return f"{_METHOD}@{socket.gethostname()}"
