"""Deletes a stored response on all replicas, or fails. Also the servicer of ReplicaService.

A response can have copies in the memory or database of several replicas, or in the shared store. A
DELETE succeeds only when the store and every known replica have confirmed that theirs is gone.
Each replica keeps a tombstone, which overrules a copy that turns up later: a delayed write, or
a store that restarts from an older snapshot. A replica that joins, or that missed a call, is sent
all tombstones, so a DELETE that failed is completed later too.

A replica that has been silent for a minute is no longer known, but may be running behind a
partition. With a shared store, it has dropped its copies by then (store/responses/copies.py).
Without one, DELETE keeps failing for the responses of which it may have a copy.
"""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

from control_plane.services.handlers import Context
from control_plane.services.replicas.peers import OWN_VERSION, PEER_TIMEOUT_SECONDS, Peer, Peers
from control_plane.store.responses.copies import ResponseCopies
from control_plane.store.responses.tombstones import Name
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE
from tokenplane.v1.replica_pb2 import ForgetResponsesRequest, ForgetResponsesResponse, Tombstone
from tokenplane.v1.replica_pb2_grpc import ReplicaServiceStub

_SYNC_SECONDS = 0.5
_BATCH = 1000


class Deleter:
    def __init__(self, copies: ResponseCopies, peers: Peers) -> None:
        self.tombstones, self._copies, self._peers = copies.tombstones, copies, peers
        #: The ids of the replicas that have all of this replica's tombstones.
        self._in_sync: set[str] = set()
        copies.on_tombstones_loaded = self._in_sync.clear

    async def delete(self, owner: str, id: str) -> bool:
        """Return whether the response existed. Raises Failure unless it is gone everywhere."""
        name, problems = (owner, id), list[str]()
        requested = [Tombstone(owner=owner, id=id)]
        removed: list[Tombstone] = []
        with _noting_failure(problems):
            removed = await self._forget(requested, only_if_stored=True)
        if not removed and name not in self.tombstones:
            removed = await self._send_to_peers(requested, problems, only_if_stored=True)
        if self._copies.is_shared:
            with _noting_failure(problems):
                if await self._copies.delete_shared(name):
                    removed = removed or requested
        if removed:
            self._copies.add_tombstones({name: removed[0].copied_at})
            self.tombstones.add(name, 0).is_unconfirmed = True
        if deletion := self.tombstones.get(name):
            await self._send_to_peers([self._tombstone(name)], problems)
            if deletion.copied_at and not self._copies.is_shared:
                lost = self._peers.lost_since(deletion.copied_at)
                problems += [f"the replica {each} was lost, and may have a copy" for each in lost]
        if problems:
            causes = "; ".join(dict.fromkeys(problems))
            raise Failure(REASON_UNAVAILABLE, f"the deletion is not confirmed, try again: {causes}")
        if deletion is None or not (removed or deletion.is_unconfirmed):
            return False
        deletion.is_unconfirmed = False
        return True

    async def forget_responses(
        self, request: ForgetResponsesRequest, context: Context
    ) -> ForgetResponsesResponse:
        await context.send_initial_metadata(OWN_VERSION)
        removed = await self._forget(request.tombstones, only_if_stored=request.only_if_stored)
        return ForgetResponsesResponse(removed=removed)

    async def run(self) -> None:
        """Send all tombstones to each replica that may lack some."""
        while True:
            peers = [peer for peer in self._peers.all() if peer.id]
            self._in_sync &= {peer.id for peer in peers}
            await asyncio.gather(*(self._sync(x) for x in peers if x.id not in self._in_sync))
            await asyncio.sleep(_SYNC_SECONDS)

    async def _forget(
        self, tombstones: Sequence[Tombstone], *, only_if_stored: bool
    ) -> list[Tombstone]:
        names = {(each.owner, each.id): each.copied_at for each in tombstones}
        removed = await self._copies.forget(names, only_if_stored=only_if_stored)
        return list(map(self._tombstone, removed))

    async def _send_to_peers(
        self, tombstones: list[Tombstone], problems: list[str], *, only_if_stored: bool = False
    ) -> list[Tombstone]:
        """Return what the other replicas removed, and add to `problems` those that failed."""
        request = ForgetResponsesRequest(tombstones=tombstones, only_if_stored=only_if_stored)
        removed: list[Tombstone] = []

        async def send(peer: Peer) -> None:
            try:
                removed.extend((await self._call(peer, request)).removed)
            except Failure as failure:
                problems.append(f"the replica {peer.address} was missed: {failure.message}")

        await asyncio.gather(*map(send, self._peers.all()))
        return removed

    async def _sync(self, peer: Peer) -> None:
        self._in_sync.add(peer.id)
        names = list(self.tombstones)
        with contextlib.suppress(Failure):
            for start in range(0, len(names), _BATCH):
                batch = map(self._tombstone, names[start : start + _BATCH])
                await self._call(peer, ForgetResponsesRequest(tombstones=batch))

    async def _call(self, peer: Peer, request: ForgetResponsesRequest) -> ForgetResponsesResponse:
        try:
            reply: ForgetResponsesResponse = await self._peers.call(
                peer, "ForgetResponses", request, PEER_TIMEOUT_SECONDS, stub=ReplicaServiceStub
            )
        except (Failure, asyncio.CancelledError):
            self._in_sync.discard(peer.id)
            raise
        return reply

    def _tombstone(self, name: Name) -> Tombstone:
        deletion = self.tombstones.get(name)
        return Tombstone(owner=name[0], id=name[1], copied_at=deletion.copied_at if deletion else 0)


@contextlib.contextmanager
def _noting_failure(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        problems.append(failure.message)
