"""Turns an object into the handlers of a service, with its secret checked in one place."""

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

from control_plane.services.door import parsing_bytes
from data_plane.access.keys import secret_in
from data_plane.codec.limits import KEPT_COPIES, PARSING_COPIES
from data_plane.contract.failure import Failure
from data_plane.contract.steering import PRIORITIES
from data_plane.runtime.allocator import give_small_blocks_back
from data_plane.runtime.budget import Budget, Charge
from data_plane.runtime.large import LARGE_BYTES
from tokenplane.v1.request_pb2 import Request

Context = grpc.aio.ServicerContext[Any, Any]

# A message's size shows only once gRPC has all of it. So a caller's messages are read in turn, and
# of the others only a megabyte comes in meanwhile. One that is slow in coming gives up its turn.
_TURN_SECONDS = 1.0
_TRIM_BYTES = 4 << 20
_BODY_FIELDS = {x.message_type: x.name for x in Request.DESCRIPTOR.oneofs_by_name["body"].fields}


def handlers(
    service: ServiceDescriptor,
    servicer: object,
    check_secret: Callable[[str], object],
    budget: Budget,
) -> grpc.GenericRpcHandler:
    """Each RPC is the servicer's coroutine of that name in snake case. It may raise Failure.

    One that streams writes to its context. A bidirectional one reads and writes serialized frames.
    A chat, a completion or an embedding comes as the body of a `Request`, which spares it a copy.
    """
    reader = _Reader(budget)
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {each.name: _handler(each, servicer, check_secret, reader) for each in service.methods},
    )


def method_name(method: MethodDescriptor) -> str:
    return re.sub("(?<!^)(?=[A-Z])", "_", method.name).lower()


def _handler(
    method: MethodDescriptor,
    servicer: object,
    check_secret: Callable[[str], object],
    reader: "_Reader",
) -> Any:
    """Each is declared as taking a stream. That is the same on the wire, and leaves it the read."""
    serve = getattr(servicer, method_name(method))

    async def guarded(_: Any, context: Context) -> Any:
        charge = Charge(reader.budget, owner_of(context))
        try:
            check_secret(secret_in(context.invocation_metadata()))
            if method.client_streaming:
                return await serve(context)
            return await serve(await reader.read(context, method.input_type, charge), context)
        except DecodeError as problem:
            await Failure.invalid(f"malformed message: {problem}").abort(context)
        except Failure as failure:
            # gRPC keeps the error until the next collection, and its frames would keep the message.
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
    """Whose share of the memory a call takes."""
    metadata = context.invocation_metadata() or ()
    return secret_in(metadata), PRIORITIES.get(str(dict(metadata).get("x-priority")).lower())


class _Reader:
    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self._turns: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def read(self, context: Context, kind: Descriptor, charge: Charge) -> Message:
        async with self._turns.setdefault(owner_of(context), asyncio.Lock()):
            reading = asyncio.ensure_future(context.read())
            await asyncio.wait([reading], timeout=_TURN_SECONDS)
        if not isinstance(data := await reading, bytes):
            raise Failure.invalid("the call has no message")
        del reading
        charge.resize(PARSING_COPIES * len(data))
        if len(data) > _TRIM_BYTES:  # gRPC has had it in small pieces.
            await asyncio.to_thread(give_small_blocks_back)
        if len(data) > LARGE_BYTES:
            charge.resize(await asyncio.to_thread(parsing_bytes, data, kind))
        message: Message
        if field := _BODY_FIELDS.get(kind):
            body = getattr(message := Request(), field)
            body.SetInParent()
            body.MergeFromString(data)
        else:
            message = GetMessageClass(kind).FromString(data)
        charge.resize(KEPT_COPIES * len(data))
        return message
