"""Builds a service's gRPC handlers, with authentication and memory accounting in one place."""

import asyncio
import re
import traceback
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import grpc
from google.protobuf.descriptor import Descriptor, MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from control_plane.services.ingress import parsing_bytes
from data_plane.access.keys import Access, secret_in
from data_plane.codec.limits import KEPT_COPIES, PARSING_COPIES
from data_plane.contract.failure import Failure
from data_plane.contract.steering import PRIORITIES
from data_plane.runtime.allocator import trim_heap
from data_plane.runtime.budget import Budget, Charge
from data_plane.runtime.large import LARGE_BYTES, lane, off_loop
from tokenplane.v1.request_pb2 import Request

Context = grpc.aio.ServicerContext[Any, Any]

# A message's size is unknown until gRPC has buffered all of it. To bound memory, each caller's
# messages are read one at a time; flow control limits the unread ones to about 1 MB each. A slow
# upload releases the lock after this long, so that it cannot block the caller's other requests.
_READ_LOCK_SECONDS = 1.0
_TRIM_BYTES = 4 << 20
_BODY_FIELDS = {x.message_type: x.name for x in Request.DESCRIPTOR.oneofs_by_name["body"].fields}


def handlers(
    service: ServiceDescriptor,
    servicer: object,
    check_secret: Callable[[str], object],
    budget: Budget,
    access: Access,
) -> grpc.GenericRpcHandler:
    """Map each RPC to the servicer's coroutine of that name in snake case, which may raise Failure.

    A server-streaming RPC writes its replies to the context. A bidirectional RPC reads and writes
    serialized frames. A chat, completion or embedding message is parsed directly into the body of a
    `Request`, which avoids a copy.
    """
    reader = _Reader(budget)
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {
            each.name: _handler(each, servicer, check_secret, reader, access)
            for each in service.methods
        },
    )


def method_name(method: MethodDescriptor) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", method.name).lower()


def _handler(
    method: MethodDescriptor,
    servicer: object,
    check_secret: Callable[[str], object],
    reader: "_Reader",
    access: Access,
) -> Any:
    """Build one RPC's handler.

    Every RPC is registered as client-streaming. That is identical on the wire, and lets the handler
    authenticate and account for memory before it reads the message.
    """
    serve = getattr(servicer, method_name(method))

    async def guarded(_: Any, context: Context) -> Any:
        charge = Charge(reader.budget, owner_of(context))
        try:
            await access.resolve(secret := secret_in(context.invocation_metadata()))
            check_secret(secret)
            if method.client_streaming:
                return await serve(context)
            return await serve(await reader.read(context, method.input_type, charge), context)
        except DecodeError as problem:
            await Failure.invalid(f"malformed message: {problem}").abort(context)
        except Failure as failure:
            # gRPC keeps the exception until the next garbage collection, and its traceback frames
            # would keep the request message alive.
            traceback.clear_frames(failure.__traceback__)
            await failure.abort(context)
        finally:
            charge.resize(0)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(guarded)
    serialize = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.stream_stream_rpc_method_handler(guarded, response_serializer=serialize)
    return grpc.stream_unary_rpc_method_handler(guarded, response_serializer=serialize)


def owner_of(context: Context) -> tuple[str, int | None]:
    """The API key and priority whose share of the memory budget a call is charged to."""
    metadata = context.invocation_metadata() or ()
    return secret_in(metadata), PRIORITIES.get(str(dict(metadata).get("x-priority")).lower())


class _Reader:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._locks: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def read(self, context: Context, kind: Descriptor, charge: Charge) -> Message:
        async with self._locks.setdefault(owner_of(context), asyncio.Lock()):
            reading = asyncio.ensure_future(context.read())
            await asyncio.wait([reading], timeout=_READ_LOCK_SECONDS)
        if not isinstance(data := await reading, bytes):
            raise Failure.invalid("the call has no message")
        del reading
        charge.resize(PARSING_COPIES * len(data))
        if len(data) > _TRIM_BYTES:  # Return gRPC's freed receive buffers to the OS.
            await asyncio.to_thread(trim_heap)
        if len(data) > LARGE_BYTES:
            with lane(owner_of(context)):
                charge.resize(await off_loop(parsing_bytes, data, kind))
        message: Message
        if field := _BODY_FIELDS.get(kind):
            body = getattr(message := Request(), field)
            body.SetInParent()
            body.MergeFromString(data)
        else:
            message = GetMessageClass(kind).FromString(data)
        charge.resize(KEPT_COPIES * len(data))
        return message
