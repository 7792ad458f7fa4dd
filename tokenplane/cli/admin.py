"""AdminService as the operating commands call it."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, TypeVar, cast

import grpc
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from data_plane.access.keys import Access, bearer
from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import Failure, StartupError
from data_plane.runtime.options import UsageError
from data_plane.wire.channels import check_tls, open_channel, split_address
from tokenplane.cli.configuration import Configuration
from tokenplane.cli.settings import ReplicaSettings
from tokenplane.v1.admin_pb2 import ListEnginesRequest, ListEnginesResponse, Outcome
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.error_pb2 import REASON_UNAUTHENTICATED

if TYPE_CHECKING:
    from tokenplane.v1.admin_pb2_grpc import AdminServiceAsyncStub

Asked = TypeVar("Asked")
Reply = TypeVar("Reply")

QUICK_SECONDS = 30.0
_CONNECT_SECONDS = 10.0


class Admin:
    """One replica's AdminService. A call that fails raises Failure."""

    def __init__(self, address: str, channel: grpc.aio.Channel, secret: str) -> None:
        self.address = address
        self.stub = cast("AdminServiceAsyncStub", AdminServiceStub(channel))
        self._metadata = bearer(secret)

    async def call(
        self,
        method: "grpc.aio.UnaryUnaryMultiCallable[Asked, Reply]",
        request: Asked,
        timeout: float | None = QUICK_SECONDS,
    ) -> Reply:
        try:
            return await method(request, metadata=self._metadata, timeout=timeout)
        except grpc.aio.AioRpcError as failed:
            raise Failure.from_call(failed) from None

    async def engines(self, model: str = "", timeout: float = QUICK_SECONDS) -> ListEnginesResponse:
        return await self.call(self.stub.ListEngines, ListEnginesRequest(model=model), timeout)


def run_client(
    config: Configuration, command: Callable[[Configuration, Admin], Awaitable[None]]
) -> None:
    try:
        asyncio.run(_run(config, command))
    except Failure as failure:
        raise StartupError(failure.message) from None


async def _run(
    config: Configuration, command: Callable[[Configuration, Admin], Awaitable[None]]
) -> None:
    access = config.get(AccessSettings)
    check_tls(access)
    Access(access)  # Names a secret that no header could carry.
    addresses = config.get(ReplicaSettings).control_plane
    for address in addresses:
        if not address.startswith("unix:"):
            split_address(address)
        async with open_channel(address, access) as channel:
            admin = Admin(address, channel, access.admin_secret)
            if await _answers(admin):
                return await command(config, admin)
    raise StartupError(
        f"no control plane answers at {', '.join(addresses)}; give its gRPC address "
        "with --control-plane, and --tls-ca if it has TLS"
    )


async def _answers(admin: Admin) -> bool:
    try:
        await admin.engines(timeout=_CONNECT_SECONDS)
    except Failure as failure:
        if failure.reason == REASON_UNAUTHENTICATED:
            raise UsageError(
                f"{admin.address} wants its admin secret; set TOKENPLANE_ADMIN_SECRET to it"
            ) from None
        return False
    return True


def as_dict(message: Message) -> dict[str, object]:
    """The same JSON as the REST routes give."""
    return MessageToDict(message, always_print_fields_with_no_presence=True)


def print_json(value: object) -> None:
    print(json.dumps(as_dict(value) if isinstance(value, Message) else value), flush=True)


def raise_failed(outcomes: Iterable[Outcome]) -> None:
    failed = [f"{one.engine}: {one.error.message}" for one in outcomes if one.error.code]
    if failed:
        raise StartupError("; ".join(failed))
