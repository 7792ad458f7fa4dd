"""The servicer of AdminService. A call whose reply has `missed` is made on every replica."""

import asyncio
from collections.abc import Awaitable, Sequence
from functools import partial
from typing import Any

from google.protobuf.message import Message

from control_plane.history.events import MOST_EVENTS, is_repeat, merged
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context, method_name
from control_plane.services.insight import USUAL_EVENTS
from control_plane.services.replicas.joining import join
from control_plane.services.replicas.peers import (
    LEAVING,
    PATIENCE_SECONDS,
    SCOPE,
    Peer,
    Peers,
    Unreached,
)
from control_plane.services.replicas.turns import turn_after
from data_plane.contract.failure import Failure
from tokenplane.v1 import admin_pb2 as pb
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1 import history_pb2 as history
from tokenplane.v1.process_pb2 import MissedReplica

#: A replica asks another for its own part of a reply, which is not yet fit to be shown.
_PART = "x-part"
# A replica that answers with one of these has not been missed: it has nothing of the kind.
_HAS_NOTHING = (error.REASON_NOT_FOUND, error.REASON_UNKNOWN_MODEL, error.REASON_UNAVAILABLE)
_WATCH_SECONDS, _WATCHED_EVENTS = 0.5, 500


class AllReplicas:
    def __init__(self, plane: ControlPlane, peers: Peers, *parts: object) -> None:
        """Each of `parts` has some of the service's methods, for this replica alone."""
        self._plane, self._peers = plane, peers
        self._own: dict[str, Any] = {}
        for method in pb.DESCRIPTOR.services_by_name["AdminService"].methods:
            if not hasattr(self, name := method_name(method)):
                own = next(getattr(part, name) for part in parts if hasattr(part, name))
                self._own[method.name] = own
                spreads = "missed" in method.output_type.fields_by_name
                setattr(self, name, partial(self._everywhere, method.name) if spreads else own)

    async def get_replica(self, _: pb.GetReplicaRequest, context: Context) -> pb.GetReplicaResponse:
        if leaving := _metadata(context).get(LEAVING):
            self._peers.has_left(str(leaving))
        return pb.GetReplicaResponse(card=self._plane.processes.card)

    async def watch_events(self, ask: history.WatchEventsRequest, context: Context) -> None:
        seen: dict[bytes, None] = {}
        sent: list[history.FleetEvent] = []
        limit, was_missed = min(ask.limit or USUAL_EVENTS, MOST_EVENTS), None
        listing = history.ListEventsRequest(limit=max(limit, _WATCHED_EVENTS))
        while not self._plane.stopping:
            replies, missed = await self._ask_all("ListEvents", listing, context)
            listed = {x.SerializeToString(): x for reply in replies for x in reply.events}
            fresh = merged(x for key, x in listed.items() if key not in seen and _is_news(x, sent))
            seen = (
                dict.fromkeys([*seen, *listed][-4 * MOST_EVENTS * len(replies) :])
                if listed.keys() - seen
                else seen
            )
            sent = (sent + fresh)[-_WATCHED_EVENTS:]
            if fresh or missed != was_missed:
                shown = fresh[-limit:] if was_missed is None else fresh
                await context.write(history.WatchEventsResponse(events=shown, missed=missed))
            was_missed = missed
            await asyncio.sleep(_WATCH_SECONDS)
        raise Failure(error.REASON_SHUTTING_DOWN, "the control plane is shutting down")

    async def _everywhere(self, method: str, ask: Message, context: Context) -> Any:
        if _PART in _metadata(context):
            return await self._own[method](ask, context)
        replies, missed = await self._ask_all(method, ask, context)
        whole = join(ask, replies)
        whole.missed.extend(missed)
        if hasattr(whole, "scope"):
            whole.scope = pb.SCOPE_REPLICA if _stays_here(context) else pb.SCOPE_FLEET
        return whole

    async def _ask_all(
        self, method: str, ask: Message, context: Context
    ) -> tuple[list[Any], list[MissedReplica]]:
        """Raises Failure if this replica refuses the call, or if none has anything to say."""
        peers = [] if _stays_here(context) else self._peers.all()
        is_reading = method.startswith(("Get", "List"))
        others = (self._read if is_reading else self._command)(peers, method, ask)
        if method == "UpdateConfig":  # What this replica refuses is tried on no other.
            own = await _result(self._own[method](ask, context))
            if isinstance(own, Failure):
                others.close()
                raise own
            results = await others
        else:
            own, results = await asyncio.gather(_result(self._own[method](ask, context)), others)
        if isinstance(own, Failure) and own.reason not in _HAS_NOTHING:
            raise own
        missed = [
            (peer, result)
            for peer, result in zip(peers, results, strict=True)
            if isinstance(result, Failure)
            and (isinstance(result, Unreached) or result.reason not in _HAS_NOTHING)
        ]
        if replies := [each for each in (own, *results) if not isinstance(each, Failure)]:
            return replies, [
                MissedReplica(replica=x.address, error=why.message) for x, why in missed
            ]
        refusal = next((why for _, why in missed if not isinstance(why, Unreached)), own)
        absent = "".join(
            f"; {x.address} was missed: {why.message}"
            for x, why in missed
            if isinstance(why, Unreached)
        )
        raise Failure(refusal.reason, refusal.message + absent, refusal.param)

    async def _read(self, peers: Sequence[Peer], method: str, ask: Message) -> list[Any]:
        calls = (self._peers.call(x, method, ask, PATIENCE_SECONDS, [(_PART, "1")]) for x in peers)
        return await asyncio.gather(*map(_result, calls))

    async def _command(self, peers: Sequence[Peer], method: str, ask: Message) -> list[Any]:
        """A command may take any time, so only the replicas that answer now are given it."""
        pings = await self._read(peers, "GetReplica", pb.GetReplicaRequest())
        row = [
            self._peers.id,
            *(x.id for x, ping in zip(peers, pings, strict=True) if not isinstance(ping, Failure)),
        ]

        async def command(peer: Peer, ping: object) -> Any:
            if isinstance(ping, Failure):
                return ping
            turn = turn_after(self._plane, row[: row.index(peer.id)])
            return await _result(self._peers.call(peer, method, ask, None, [(_PART, "1"), *turn]))

        return await asyncio.gather(*map(command, peers, pings))


def _is_news(event: history.FleetEvent, sent: Sequence[history.FleetEvent]) -> bool:
    is_more = event.kind == history.EVENT_KIND_ANSWERS_RESUMED
    return is_more or not any(is_repeat(event, earlier) for earlier in sent)


async def _result(call: Awaitable[Any]) -> Any:
    try:
        return await call
    except Failure as failure:
        return failure


def _stays_here(context: Context) -> bool:
    return _metadata(context).get(SCOPE) == "replica"


def _metadata(context: Context) -> dict[str, str | bytes]:
    return dict(context.invocation_metadata() or ())
