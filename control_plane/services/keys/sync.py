"""Exchanges the issued keys with the other replicas, and is the servicer of KeySyncService.

This does not depend on the store, so it also covers replicas that share none, and a revocation
while the shared store is down. Each call both sends and fetches, since of two replicas only one may
know the other.
"""

import asyncio
from dataclasses import dataclass

from control_plane.services.handlers import Context
from control_plane.services.keys.issued import IssuedKeys
from control_plane.services.replicas.peers import OWN_VERSION, Peer, Peers
from data_plane.contract.failure import Failure
from tokenplane.v1.key_pb2 import SyncKeysRequest, SyncKeysResponse
from tokenplane.v1.key_pb2_grpc import KeySyncServiceStub
from tokenplane.v1.process_pb2 import MissedReplica

_SYNC_SECONDS = 0.5
_BATCH = 1000


@dataclass
class _Progress:
    """How much of this replica's log a peer has, and how much of the peer's this one has."""

    sent: int = 0
    received: int = 0


class KeySync:
    def __init__(self, issued: IssuedKeys, peers: Peers) -> None:
        self._issued, self._peers = issued, peers
        # By the peer's id, which changes when it restarts.
        self._progress: dict[str, _Progress] = {}

    async def sync_keys(self, request: SyncKeysRequest, context: Context) -> SyncKeysResponse:
        await context.send_initial_metadata(OWN_VERSION)
        self._issued.merge(request.records)
        return SyncKeysResponse(records=self._issued.log[request.skip : request.skip + _BATCH])

    async def publish(self) -> list[MissedReplica]:
        """Bring every replica up to date now, and return those that did not answer."""
        return list(filter(None, await asyncio.gather(*map(self._sync, self._peers.all()))))

    async def run(self) -> None:
        """Keep the replicas in step, until cancelled. A slow one does not delay the others."""
        running: dict[str, asyncio.Task[object]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                peers = self._peers.all()
                self._progress = {
                    x.id: self._progress.get(x.id, _Progress()) for x in peers if x.id
                }
                running = {address: task for address, task in running.items() if not task.done()}
                for peer in peers:
                    if peer.address not in running:
                        running[peer.address] = tasks.create_task(self._sync(peer))
                await asyncio.sleep(_SYNC_SECONDS)

    async def _sync(self, peer: Peer) -> MissedReplica | None:
        progress = self._progress.get(peer.id) or _Progress()
        while True:
            sent, received = progress.sent, progress.received
            request = SyncKeysRequest(records=self._issued.log[sent : sent + _BATCH], skip=received)
            try:
                reply: SyncKeysResponse = await self._peers.call_to_join(
                    peer, "SyncKeys", request, KeySyncServiceStub
                )
            except Failure as failure:
                return MissedReplica(replica=peer.address, error=failure.message)
            self._issued.merge(reply.records)
            progress.sent = max(progress.sent, sent + len(request.records))
            progress.received = max(progress.received, received + len(reply.records))
            if max(len(request.records), len(reply.records)) < _BATCH:
                return None
