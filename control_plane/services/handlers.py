"""Turns an object into the handlers of a service, with its secret checked in one place."""

import re
from collections.abc import Callable
from typing import Any

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass

from data_plane.access.keys import secret_in
from data_plane.contract.failure import Failure

Context = grpc.aio.ServicerContext[Any, Any]


def handlers(
    service: ServiceDescriptor, servicer: object, check_secret: Callable[[str], object]
) -> grpc.GenericRpcHandler:
    """Each RPC is the servicer's coroutine of that name in snake case. It may raise Failure.

    One that streams writes to its context. A bidirectional one reads and writes serialized frames.
    """
    return grpc.method_handlers_generic_handler(
        service.full_name,
        {method.name: _handler(method, servicer, check_secret) for method in service.methods},
    )


def _handler(
    method: MethodDescriptor, servicer: object, check_secret: Callable[[str], object]
) -> Any:
    serve = getattr(servicer, re.sub("(?<!^)(?=[A-Z])", "_", method.name).lower())
    request_type = GetMessageClass(method.input_type)

    async def guarded(request: Any, context: Context) -> Any:
        try:
            check_secret(secret_in(context.invocation_metadata()))
            if method.client_streaming:
                return await serve(context)
            return await serve(request_type.FromString(request), context)
        except DecodeError as problem:
            await Failure.invalid(f"malformed message: {problem}").abort(context)
        except Failure as failure:
            await failure.abort(context)

    if method.client_streaming:
        return grpc.stream_stream_rpc_method_handler(guarded)
    serialize = GetMessageClass(method.output_type).SerializeToString
    if method.server_streaming:
        return grpc.unary_stream_rpc_method_handler(guarded, response_serializer=serialize)
    return grpc.unary_unary_rpc_method_handler(guarded, response_serializer=serialize)
