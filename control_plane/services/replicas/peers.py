"""The other replicas. Engines, facades and the store pass their cards on, and --peer names more.

A card is signed with the admin secret, so an engine cannot invent a replica. And a replica is shown
a token that only it accepts, so whoever takes over its address learns nothing of use.
"""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from control_plane.fleet.processes import Processes
from data_plane.access.keys import Access, bearer
from data_plane.contract.failure import Failure, StartupError
from data_plane.wire.channels import method_of, open_channel, resolve, split_address
from tokenplane.v1.admin_pb2 import GetReplicaRequest
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.process_pb2 import ReplicaCard

Metadata = Sequence[tuple[str, str | bytes]]

SCOPE, LEAVING = "x-scope", "x-leaving"
PATIENCE_SECONDS = 2.0
_LOOK_SECONDS = 1.0
# For so long, a replica that has vanished without a word is named as missed.
_MISSED_SECONDS = 60.0
_MOST_PEERS = 64
_SILENCES = {
    grpc.StatusCode.UNAVAILABLE: "it cannot be reached",
    grpc.StatusCode.DEADLINE_EXCEEDED: "it does not answer",
    grpc.StatusCode.UNIMPLEMENTED: "it is of an earlier release",
}


@dataclass
class Peer:
    address: str
    #: Empty if it cannot be asked. `problem` then says why.
    id: str
    problem: str
    heard_at: float


class Peers:
    def __init__(self, processes: Processes, access: Access, named: Sequence[str]) -> None:
        """Raises StartupError."""
        self.id = secrets.token_hex(8)
        self._processes, self._access = processes, access
        self._named = {name: split_address(name)[0] for name in named}
        self._known: dict[str, Peer] = {}
        #: By address: the name that it was resolved from, and the channel.
        self._hosts: dict[str, str] = {}
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._certificates = access.certificates
        self._left: list[str] = []
        access.on_change.append(lambda: self.advertise(self.name))

    @property
    def name(self) -> str:
        return self._processes.card.address

    def advertise(self, address: str) -> None:
        card = ReplicaCard(id=self.id, address=address)
        card.signature = self._signature(card)
        if card != self._processes.card:
            self._processes.set_card(card)

    def check_secret(self, secret: str) -> None:
        """Lets in an admin, or another replica."""
        if not hmac.compare_digest(secret.encode(errors="replace"), self._token(self.id).encode()):
            self._access.admin(secret)

    def all(self) -> list[Peer]:
        now = time.monotonic()
        cards = {(card.id, card.address, card.signature): card for card in self._processes.cards()}
        for card in sorted(cards.values(), key=lambda each: bool(each.id)):
            if not card.id:
                self._note(card.address, "", "it is of an earlier release", now)
            elif hmac.compare_digest(card.signature, self._signature(card)):
                self._note(card.address, card.id, "", now)
            elif card.id != self.id and card.address not in self._known:
                self._note(card.address, "", "it has another admin secret", now)
        for address, peer in list(self._known.items()):
            if now - peer.heard_at > (
                _MISSED_SECONDS if peer.id else 2 * PATIENCE_SECONDS + _LOOK_SECONDS
            ):
                del self._known[address]
        # One replica may be known under its own address and under that of --peer.
        peers = sorted(self._known.values(), key=lambda each: (each.heard_at, each.address))
        return sorted({x.id or x.address: x for x in peers}.values(), key=lambda x: x.address)

    def has_left(self, id: str) -> None:
        self._left = [*self._left[-_MOST_PEERS:], id]
        self._known = {address: peer for address, peer in self._known.items() if peer.id != id}

    async def call(
        self, peer: Peer, method: str, ask: Message, seconds: float | None, more: Metadata = ()
    ) -> Any:
        """Raises Failure."""
        if not peer.id:
            raise Unreached(peer.problem)
        return await self._call(peer.address, self._token(peer.id), method, ask, seconds, more)

    async def run(self) -> None:
        while True:
            await asyncio.gather(*map(self._look_up, self._named))
            self.all()
            stale = self._channels.keys() - self._known.keys()
            if self._certificates is not self._access.certificates:
                self._certificates, stale = self._access.certificates, set(self._channels)
            for address in stale:  # gRPC closes a channel once its last call has let go of it.
                del self._channels[address]
            await asyncio.sleep(_LOOK_SECONDS)

    async def leave(self) -> None:
        """Tell the others, so that they do not name this replica as missed."""
        word = ((LEAVING, self.id),)
        calls = (
            self.call(x, "GetReplica", GetReplicaRequest(), _LOOK_SECONDS, word) for x in self.all()
        )
        await asyncio.gather(*calls, return_exceptions=True)
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _look_up(self, name: str) -> None:
        async def ask(address: str) -> None:
            self._hosts[address], secret = self._named[name], self._access.settings.admin_secret
            try:
                reply = await self._call(
                    address, secret, "GetReplica", GetReplicaRequest(), PATIENCE_SECONDS, ()
                )
                self._note(address, reply.card.id, "", time.monotonic())
            except Failure as failure:
                self._note(address, "", failure.message, time.monotonic())

        with contextlib.suppress(OSError, UnicodeError, StartupError):
            await asyncio.gather(*map(ask, await resolve(name)))

    def _note(self, address: str, id: str, problem: str, now: float) -> None:
        has_room = address in self._known or len(self._known) < _MOST_PEERS
        if id == self.id:
            self._known.pop(address, None)
        elif address != self.name and id not in self._left and has_room:
            self._known[address] = Peer(address, id, problem, now)

    async def _call(
        self,
        address: str,
        secret: str,
        method: str,
        ask: Message,
        seconds: float | None,
        more: Metadata,
    ) -> Any:
        if address not in self._channels:
            host = self._hosts.get(address, "")
            self._channels[address] = open_channel(address, self._access, host)
        call = method_of(AdminServiceStub, self._channels[address], method)
        metadata = (*bearer(secret), (SCOPE, "replica"), *more)
        try:
            return await call(ask, metadata=metadata, timeout=seconds)
        except grpc.aio.AioRpcError as failed:
            if not failed.trailing_metadata() and failed.code() in _SILENCES:
                raise Unreached(_SILENCES[failed.code()]) from None
            raise Failure.from_call(failed) from None

    def _signature(self, card: ReplicaCard) -> bytes:
        return self._access.sign("card", card.id, card.address)

    def _token(self, id: str) -> str:
        return self._access.sign("token", id).hex()


class Unreached(Failure):
    """The replica did not answer at all."""

    def __init__(self, why: str) -> None:
        super().__init__(REASON_UNAVAILABLE, why)
