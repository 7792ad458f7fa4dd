"""The AdminService servicer, which fans each call out over the replicas as table.py specifies.

The replica that takes a call coordinates it. It asks each peer for a partial reply, marked with
`x-part` metadata so that the peer does not fan out again, and merges those with its own.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import Message

from control_plane.observe.events import MAX_EVENTS, is_repeat, merged
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context, method_name
from control_plane.services.insight import DEFAULT_EVENTS
from control_plane.services.replicas.delivery import delivery_metadata
from control_plane.services.replicas.peers import (
    LEAVING,
    OWN_VERSION,
    PEER_TIMEOUT_SECONDS,
    SCOPE,
    Peer,
    Peers,
    Unreachable,
    wire_version_in,
)
from control_plane.services.replicas.table import RPCS, Fanout
from data_plane.contract.failure import Failure
from data_plane.wire.version import check_wire_version
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.process_pb2 import MissedReplica

_PART = "x-part"
# These errors mean that a replica has nothing to contribute, so it is not reported as missed.
_NO_RESULT = (error.REASON_NOT_FOUND, error.REASON_UNKNOWN_MODEL, error.REASON_UNAVAILABLE)
_WATCH_SECONDS, _WATCHED_EVENTS = 0.5, 500


class FanoutService:
    def __init__(self, plane: ControlPlane, peers: Peers, *services: object) -> None:
        """Each of `services` implements some of the RPCs, for this replica alone."""
        self._plane, self._peers = plane, peers
        self._local: dict[str, Any] = {}
        for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods:
            name, fanout = method_name(method), RPCS[method.name].fanout
            local = next(getattr(each, name) for each in (self, *services) if hasattr(each, name))
            self._local[method.name] = local
            is_merged = fanout not in (Fanout.LOCAL, Fanout.POLL, Fanout.REPLICATED)
            setattr(self, name, partial(self._fan_out, method.name) if is_merged else local)

    async def get_replica(self, _: pb.GetReplicaRequest, context: Context) -> pb.GetReplicaResponse:
        await _exchange_versions(context)
        if leaving := _metadata(context).get(LEAVING):
            self._peers.has_left(str(leaving))
        return pb.GetReplicaResponse(card=self._plane.processes.announcement)

    async def watch_events(self, request: history.WatchEventsRequest, context: Context) -> None:
        seen: dict[bytes, None] = {}
        sent: list[history.FleetEvent] = []
        limit, was_missed = min(request.limit or DEFAULT_EVENTS, MAX_EVENTS), None
        listing = history.ListEventsRequest(limit=max(limit, _WATCHED_EVENTS))
        while not self._plane.stopping:
            replies, missed = await self._call_all("ListEvents", listing, context)
            listed = {x.SerializeToString(): x for reply in replies for x in reply.events}
            new = merged(x for key, x in listed.items() if key not in seen and _is_new(x, sent))
            if listed.keys() - seen:
                seen = dict.fromkeys([*seen, *listed][-4 * MAX_EVENTS * len(replies) :])
            sent = (sent + new)[-_WATCHED_EVENTS:]
            if new or missed != was_missed:
                shown = new[-limit:] if was_missed is None else new
                await context.write(history.WatchEventsResponse(events=shown, missed=missed))
            was_missed = missed
            await asyncio.sleep(_WATCH_SECONDS)
        raise Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")

    async def _fan_out(self, method: str, request: Message, context: Context) -> Any:
        if _PART in _metadata(context):
            await _exchange_versions(context)
            return await self._local[method](request, context)
        replies, missed = await self._call_all(method, request, context)
        reply = RPCS[method].merge(request, replies)
        reply.missed.extend(missed)
        if derive := RPCS[method].derive:
            derive(reply)
        if hasattr(reply, "scope"):
            reply.scope = pb.SCOPE_REPLICA if _is_replica_scoped(context) else pb.SCOPE_FLEET
        return reply

    async def _call_all(
        self, method: str, request: Message, context: Context
    ) -> tuple[list[Any], list[MissedReplica]]:
        """Return the replicas' replies, this one's first, and the replicas that were missed.

        Raises Failure if this replica rejects the call, or if no replica has a result.
        """
        peers = [] if _is_replica_scoped(context) else self._peers.all()
        fanout, local = RPCS[method].fanout, self._local[method]
        call_peers = self._read if fanout is Fanout.READ else self._command
        if fanout is Fanout.LOCAL_THEN_COMMAND:
            own = await local(request, context)
            results = await call_peers(peers, method, request)
        else:
            own, results = await asyncio.gather(
                _result(local(request, context)), call_peers(peers, method, request)
            )
        if isinstance(own, Failure) and own.reason not in _NO_RESULT:
            raise own
        missed = [
            (peer, result)
            for peer, result in zip(peers, results, strict=True)
            if isinstance(result, Failure)
            and (isinstance(result, Unreachable) or result.reason not in _NO_RESULT)
        ]
        if replies := [each for each in (own, *results) if not isinstance(each, Failure)]:
            return replies, [
                MissedReplica(replica=x.address, error=why.message) for x, why in missed
            ]
        rejection = next((why for _, why in missed if not isinstance(why, Unreachable)), own)
        unreachable = "".join(
            f"; {x.address} was missed: {why.message}"
            for x, why in missed
            if isinstance(why, Unreachable)
        )
        raise Failure(rejection.reason, rejection.message + unreachable, rejection.param)

    async def _read(self, peers: Sequence[Peer], method: str, request: Message) -> list[Any]:
        calls = (
            self._peers.call(peer, method, request, PEER_TIMEOUT_SECONDS, [(_PART, "1")])
            for peer in peers
        )
        return await asyncio.gather(*map(_result, calls))

    async def _command(self, peers: Sequence[Peer], method: str, request: Message) -> list[Any]:
        """A command has no timeout, so it is sent only to the peers that answer a ping first."""
        pings = await self._read(peers, "GetReplica", pb.GetReplicaRequest())
        order = [
            self._peers.id,
            *(x.id for x, ping in zip(peers, pings, strict=True) if not isinstance(ping, Failure)),
        ]

        async def command(peer: Peer, ping: object) -> Any:
            if isinstance(ping, Failure):
                return ping
            earlier = order[: order.index(peer.id)]
            metadata = [(_PART, "1"), *delivery_metadata(self._plane, earlier)]
            return await _result(self._peers.call(peer, method, request, None, metadata))

        return await asyncio.gather(*map(command, peers, pings))


async def _exchange_versions(context: Context) -> None:
    """Send this replica's wire version, and refuse a replica that calls with another."""
    metadata = _metadata(context)
    if _PART in metadata:
        check_wire_version("the calling replica", wire_version_in(metadata.items()))
    await context.send_initial_metadata(OWN_VERSION)


def _is_new(event: history.FleetEvent, sent: Sequence[history.FleetEvent]) -> bool:
    """False for another replica's report of a sent event. Further resumptions are always new."""
    is_resumption = event.kind == history.EVENT_KIND_ANSWERS_RESUMED
    return is_resumption or not any(is_repeat(event, earlier) for earlier in sent)


async def _result(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except Failure as failure:
        return failure


def _is_replica_scoped(context: Context) -> bool:
    return _metadata(context).get(SCOPE) == "replica"


def _metadata(context: Context) -> dict[str, str | bytes]:
    return dict(context.invocation_metadata() or ())
