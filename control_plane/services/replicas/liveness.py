"""Pings the other replicas, so that their shutdowns and losses are logged when they happen."""

import asyncio
import time

from control_plane.observe.replicas import ReplicaEvents
from control_plane.services.replicas.peers import PEER_TIMEOUT_SECONDS, Peer, Peers, Unreachable
from data_plane.contract.failure import Failure
from tokenplane.v1.admin_pb2 import GetReplicaRequest

_PING_SECONDS = 1.0
# One ping also fails when this replica is stalled, and the next while its channel reconnects.
_FAILURES_TO_LOSS = 3


class Liveness:
    def __init__(self, peers: Peers, events: ReplicaEvents) -> None:
        self._peers, self._events = peers, events
        #: By id. A peer that is no longer listed stays here until it is known what became of it.
        self._watched: dict[str, Peer] = {}
        #: By id: when the first of the consecutive failed pings was sent, and their number.
        self._failures: dict[str, tuple[float, int]] = {}

    async def run(self) -> None:
        while True:
            listed = {peer.id: peer for peer in self._peers.all() if peer.id}
            watched, self._watched = self._watched | listed, listed.copy()
            await asyncio.gather(*(self._check(x, id in listed) for id, x in watched.items()))
            self._failures = {id: x for id, x in self._failures.items() if id in self._watched}
            await asyncio.sleep(_PING_SECONDS)

    async def _check(self, peer: Peer, is_listed: bool) -> None:
        if self._peers.has_shut_down(peer.id):
            self._events.peer_stopped(peer.id, peer.address)
            return
        since, failures = self._failures.get(peer.id, (time.monotonic(), 0))
        try:
            reply = await self._peers.call(
                peer, "GetReplica", GetReplicaRequest(), PEER_TIMEOUT_SECONDS
            )
            if reply.card.id == peer.id:
                self._failures.pop(peer.id, None)
                self._events.peer_answered(peer.id)
                return
        except Failure as failure:
            if is_listed and not isinstance(failure, Unreachable):
                return  # The peer may be running with another admin secret, during a rotation.
        self._failures[peer.id] = since, failures + 1
        if failures + 1 < _FAILURES_TO_LOSS:
            self._watched[peer.id] = peer
        else:
            self._events.peer_lost(peer.id, peer.address, time.monotonic() - since)
