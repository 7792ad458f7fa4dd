"""Discovers the other replicas, and makes admin calls to them.

Each replica publishes an announcement (`ReplicaCard`) with its id and address. Engines, facades
and the shared store relay the announcements, and --peer names further addresses.

Announcements are signed with the admin secret, so an engine cannot invent a replica. A call to a
peer carries a token derived from that peer's id, not the secret, so whoever takes over the peer's
address learns nothing reusable.
"""

import asyncio
import contextlib
import hmac
import secrets
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import grpc
from google.protobuf.message import Message

from control_plane.fleet.processes import Processes
from data_plane.access.generated import ADMIN_SECRET
from data_plane.access.keys import Access, bearer, local_secret
from data_plane.contract.failure import Failure, StartupError
from data_plane.wire.channels import method_of, open_channel, resolve, split_address
from data_plane.wire.version import WIRE_VERSION, incompatible
from tokenplane.v1.admin_pb2 import GetReplicaRequest
from tokenplane.v1.admin_pb2_grpc import AdminServiceStub
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.process_pb2 import ReplicaCard

Metadata = Sequence[tuple[str, str | bytes]]

SCOPE, LEAVING, VERSION = "x-scope", "x-leaving", "x-wire-version"
OWN_VERSION = ((VERSION, str(WIRE_VERSION)),)
PEER_TIMEOUT_SECONDS = 2.0
_POLL_SECONDS = 1.0
# How long a replica that disappeared without a graceful shutdown is reported as missed.
_MISSED_SECONDS = 60.0
_MAX_PEERS = 64
_UNREACHABLE = {
    grpc.StatusCode.UNAVAILABLE: "it cannot be reached",
    grpc.StatusCode.DEADLINE_EXCEEDED: "it does not answer",
    grpc.StatusCode.UNIMPLEMENTED: incompatible("it", 0).message,
}


@dataclass
class Peer:
    address: str
    #: Empty if the peer cannot be called, in which case `problem` gives the reason.
    id: str
    problem: str
    seen_at: float


class Peers:
    def __init__(self, processes: Processes, access: Access, named: Sequence[str]) -> None:
        """`named` holds the addresses of --peer. Raises StartupError if one is malformed."""
        self.id = secrets.token_hex(8)
        self._processes, self._access = processes, access
        self._named = {name: split_address(name)[0] for name in named}
        self._known: dict[str, Peer] = {}
        #: For each address, the host name that it was resolved from, for TLS verification.
        self._hosts: dict[str, str] = {}
        self._channels: dict[str, grpc.aio.Channel] = {}
        self._certificates = access.certificates
        self._left: list[str] = []
        #: By address: the ids of the replicas that fell silent, and when, by the wall clock.
        self._lost: dict[str, tuple[str, float]] = {}
        access.on_change.append(lambda: self.advertise(self.name))

    @property
    def name(self) -> str:
        return self._processes.announcement.address

    def advertise(self, address: str) -> None:
        card = ReplicaCard(id=self.id, address=address)
        card.signature = self._signature(card)
        if card != self._processes.announcement:
            self._processes.set_announcement(card)

    def check_secret(self, secret: str) -> None:
        """Accept the admin secret or a peer's token. Raises Failure for anything else."""
        if not hmac.compare_digest(secret.encode(errors="replace"), self._token(self.id).encode()):
            self._access.admin(secret)

    def all(self) -> list[Peer]:
        """Update the peers from the announcements, drop expired ones, and return the rest."""
        now = time.monotonic()
        cards = {
            (card.id, card.address, card.signature): card
            for card in self._processes.announcements()
        }
        for card in cards.values():
            if hmac.compare_digest(card.signature, self._signature(card)):
                self._record(card.address, card.id, "", now)
            elif card.id not in ("", self.id) and card.address not in self._known:
                self._record(card.address, "", "it has another admin secret", now)
        for address, peer in list(self._known.items()):
            if now - peer.seen_at > (
                _MISSED_SECONDS if peer.id else 2 * PEER_TIMEOUT_SECONDS + _POLL_SECONDS
            ):
                del self._known[address]
                if peer.id:
                    self._lost[address] = peer.id, time.time()
        while len(self._lost) > _MAX_PEERS:
            del self._lost[next(iter(self._lost))]
        # One replica may be known under its own address and under that of --peer.
        peers = sorted(self._known.values(), key=lambda each: (each.seen_at, each.address))
        return sorted({x.id or x.address: x for x in peers}.values(), key=lambda x: x.address)

    def lost_since(self, moment: float) -> list[str]:
        """The addresses of replicas that vanished after `moment`, and may still be running."""
        return [address for address, (_, lost_at) in self._lost.items() if lost_at > moment]

    def has_left(self, id: str) -> None:
        self._left = [*self._left[-_MAX_PEERS:], id]
        self._known = {address: peer for address, peer in self._known.items() if peer.id != id}

    def has_shut_down(self, id: str) -> bool:
        return id in self._left

    async def call(
        self,
        peer: Peer,
        method: str,
        request: Message,
        timeout: float | None,
        extra: Metadata = (),
        stub: type = AdminServiceStub,
    ) -> Any:
        """Call a method of `stub`'s service on `peer`. Raises Failure."""
        if not peer.id:
            raise Unreachable(peer.problem)
        return await self._call(
            peer.address, self._token(peer.id), method, request, timeout, extra, stub
        )

    async def call_to_join(self, peer: Peer, method: str, request: Message, stub: type) -> Any:
        """Like `call`, but also reaches a local --peer that has just generated an admin secret.

        A replica that has no secret yet sends the generated one, as an operator's command does.
        """
        settings, secret = self._access.settings, ""
        if not settings.admin_secret and peer.address in self._hosts:
            secret = local_secret(ADMIN_SECRET, peer.address, settings.state_dir)
        if not secret:
            return await self.call(peer, method, request, PEER_TIMEOUT_SECONDS, stub=stub)
        return await self._call(
            peer.address, secret, method, request, PEER_TIMEOUT_SECONDS, (), stub
        )

    async def run(self) -> None:
        """Poll the --peer addresses, and drop stale channels, until cancelled."""
        while True:
            await asyncio.gather(*map(self._look_up, self._named))
            self.all()
            stale = self._channels.keys() - self._known.keys()
            if self._certificates is not self._access.certificates:
                self._certificates, stale = self._access.certificates, set(self._channels)
            for address in stale:  # gRPC closes a channel once no call refers to it.
                del self._channels[address]
            await asyncio.sleep(_POLL_SECONDS)

    async def leave(self) -> None:
        """Announce this replica's shutdown, so that the peers do not report it as missed."""
        metadata = ((LEAVING, self.id),)
        calls = (
            self.call(x, "GetReplica", GetReplicaRequest(), _POLL_SECONDS, metadata)
            for x in self.all()
        )
        await asyncio.gather(*calls, return_exceptions=True)
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _look_up(self, name: str) -> None:
        async def identify(address: str) -> None:
            self._hosts[address], secret = self._named[name], self._access.settings.admin_secret
            try:
                reply = await self._call(
                    address, secret, "GetReplica", GetReplicaRequest(), PEER_TIMEOUT_SECONDS, ()
                )
                self._record(address, reply.card.id, "", time.monotonic())
            except Failure as failure:
                self._record(address, "", failure.message, time.monotonic())

        with contextlib.suppress(OSError, UnicodeError, StartupError):
            await asyncio.gather(*map(identify, await resolve(name)))

    def _record(self, address: str, id: str, problem: str, now: float) -> None:
        if id:  # A lost replica is back, or its process has ended and another has its address.
            self._lost = {x: v for x, v in self._lost.items() if x != address and v[0] != id}
        fits = address in self._known or len(self._known) < _MAX_PEERS
        if id == self.id:
            self._known.pop(address, None)
        elif address != self.name and id not in self._left and fits:
            self._known[address] = Peer(address, id, problem, now)

    async def _call(
        self,
        address: str,
        secret: str,
        method: str,
        request: Message,
        timeout: float | None,
        extra: Metadata,
        stub: type = AdminServiceStub,
    ) -> Any:
        if address not in self._channels:
            host = self._hosts.get(address, "")
            self._channels[address] = open_channel(address, self._access, host)
        call = method_of(stub, self._channels[address], method)
        metadata = (*bearer(secret), (SCOPE, "replica"), *OWN_VERSION, *extra)
        try:
            reply = await (rpc := call(request, metadata=metadata, timeout=timeout))
        except grpc.aio.AioRpcError as failed:
            if not failed.trailing_metadata() and failed.code() in _UNREACHABLE:
                raise Unreachable(_UNREACHABLE[failed.code()]) from None
            raise Failure.from_call(failed) from None
        if (version := wire_version_in(await rpc.initial_metadata())) != WIRE_VERSION:
            raise Unreachable(incompatible("it", version).message)
        return reply

    def _signature(self, card: ReplicaCard) -> bytes:
        return self._access.sign("card", card.id, card.address)

    def _token(self, id: str) -> str:
        return self._access.sign("token", id).hex()


def wire_version_in(metadata: Iterable[tuple[str, str | bytes]]) -> int:
    """The wire version in a replica's request or reply metadata, or 0 if there is none."""
    value = next((str(value) for key, value in metadata if key == VERSION), "")
    return int(value) if value.isdecimal() and len(value) < 10 else 0


class Unreachable(Failure):
    """The peer did not answer, or cannot be called."""

    def __init__(self, why: str) -> None:
        super().__init__(REASON_UNAVAILABLE, why)
