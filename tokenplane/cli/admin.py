"""The AdminService client that the operator's commands share, and their JSON output."""

import asyncio
import json
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeVar, cast

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from data_plane.access.generated import ADMIN_SECRET
from data_plane.access.keys import Access, bearer, local_secret
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from data_plane.wire.channels import open_channel, split_address
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import ReplicaSettings
from tokenplane.v1.admin_pb2 import (
    GetFleetRequest,
    GetFleetResponse,
    ListEnginesRequest,
    Outcome,
)
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED, REASON_UNSUPPORTED
from tokenplane.v1.process_pb2 import MissedReplica

if TYPE_CHECKING:
    from tokenplane.v1.admin_pb2_grpc import AdminServiceAsyncStub

Request = TypeVar("Request")
Reply = TypeVar("Reply")

_TIMEOUT_SECONDS = 30.0
_CONNECT_SECONDS = 10.0


class Admin:
    """A client of one replica's AdminService. A failed call raises Failure."""

    def __init__(self, address: str, channel: grpc.aio.Channel, secret: str) -> None:
        self.address, self.secret = address, secret
        self.stub = cast("AdminServiceAsyncStub", AdminServiceStub(channel))
        self._metadata = bearer(secret)

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        timeout: float | None = _TIMEOUT_SECONDS,
    ) -> Reply:
        try:
            reply = await method(request, metadata=self._metadata, timeout=timeout)
        except grpc.aio.AioRpcError as failed:
            raise self._failure_of(failed) from None
        if not isinstance(reply, GetFleetResponse):  # GetFleet lists them among its problems.
            warn_of_missed(getattr(reply, "missed", ()))
        return reply

    async def watch(
        self, method: "grpc.aio.UnaryStreamMultiCallable[Request, Reply]", request: Request
    ) -> AsyncIterator[Reply]:
        try:
            async for reply in method(request, metadata=self._metadata):
                yield reply
        except grpc.aio.AioRpcError as failed:
            raise self._failure_of(failed) from None

    async def fleet(self, model: str = "") -> GetFleetResponse:
        """Return the status of the fleet, or of one model, merged over all replicas."""
        return await self.call(self.stub.GetFleet, GetFleetRequest(model=model))

    def _failure_of(self, failed: grpc.aio.AioRpcError) -> Failure:
        if failed.code() == grpc.StatusCode.UNIMPLEMENTED and not failed.trailing_metadata():
            return Failure(
                REASON_UNSUPPORTED,
                f"the control plane at {self.address} does not support this command; upgrade it",
            )
        return Failure.from_call(failed)


def warn_of_missed(missed: Iterable[MissedReplica]) -> None:
    for each in missed:
        print(
            printable(f"tokenplane: replica {each.replica} did not answer: {each.error}"),
            file=sys.stderr,
        )


def run_client(
    config: Configuration, command: Callable[[Configuration, Admin], Awaitable[None]]
) -> None:
    """Run a command against the first of the --control-plane addresses that is reachable."""
    try:
        asyncio.run(_run(config, command))
    except Failure as failure:
        raise StartupError(failure.message) from None


async def _run(
    config: Configuration, command: Callable[[Configuration, Admin], Awaitable[None]]
) -> None:
    access = Access(config.get(AccessSettings))
    addresses = config.get(ReplicaSettings).control_plane
    for address in addresses:
        if not address.startswith("unix:"):
            split_address(address)
        async with open_channel(address, access) as channel:
            generated = local_secret(ADMIN_SECRET, address, access.settings.state_dir)
            admin = Admin(address, channel, access.settings.admin_secret or generated)
            if await _is_reachable(admin):
                return await command(config, admin)
    raise StartupError(
        f"no control plane answers at {', '.join(addresses)}; start `tokenplane serve`, or give "
        "its gRPC address with --control-plane, and --tls-ca if it uses TLS"
    )


async def _is_reachable(admin: Admin) -> bool:
    try:
        await admin.call(admin.stub.ListEngines, ListEnginesRequest(), _CONNECT_SECONDS)
    except Failure as failure:
        if failure.reason == REASON_UNAUTHENTICATED:
            raise UsageError(
                f"{admin.address} requires its admin secret; set TOKENPLANE_ADMIN_SECRET to it, "
                "or give the router's --state-dir if it generated one"
            ) from None
        return False
    return True


def print_json(value: object) -> None:
    """Print one line of JSON. A protobuf message gets the same form as on the REST routes."""
    if isinstance(value, Message):
        value = MessageToDict(value, always_print_fields_with_no_presence=True)
    print(json.dumps(value), flush=True)


def raise_for_failures(outcomes: Iterable[Outcome]) -> None:
    failed = [f"{one.engine}: {one.error.message}" for one in outcomes if one.error.code]
    if failed:
        raise StartupError("; ".join(failed))
