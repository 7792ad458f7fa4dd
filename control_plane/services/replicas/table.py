"""How each AdminService RPC is fanned out over replicas, and how their replies are merged.

A new RPC needs one row here. An RPC that is sent to other replicas also needs a `missed` field in
its response, which names the replicas that did not answer.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from control_plane.observe.diagnosis import diagnose
from control_plane.services.replicas import merge
from control_plane.services.replicas.merge import Fields, Merge


class Fanout(Enum):
    #: Only the replica that took the call answers.
    LOCAL = auto()
    #: All replicas are queried concurrently, with a short timeout.
    READ = auto()
    #: All replicas that answer a ping run it concurrently, with no timeout. An engine that is
    #: attached to several replicas gets a command from only one of them (see delivery.py).
    COMMAND = auto()
    #: Like COMMAND, but the other replicas run it only after this one has accepted it.
    LOCAL_THEN_COMMAND = auto()
    #: A stream that polls a READ RPC. `FanoutService` has a method for each of these.
    POLL = auto()
    #: The replica that took the call makes the change, and itself replicates the result.
    REPLICATED = auto()


class Row(NamedTuple):
    fanout: Fanout
    merge: Merge = Fields()
    #: Adds derived fields to the merged reply, after its `missed` field has been set.
    derive: Callable[[Any], None] | None = None


_OUTCOMES = Fields(concatenated=("outcomes",))

RPCS: dict[str, Row] = {
    # Fleet status and history
    "GetFleet": Row(Fanout.READ, merge.fleet, derive=diagnose),
    "ListEvents": Row(Fanout.READ, merge.events),
    "WatchEvents": Row(Fanout.POLL),
    "GetHistory": Row(Fanout.READ, merge.history),
    "GetUsage": Row(Fanout.READ, merge.usage),
    # API keys
    "CreateKey": Row(Fanout.REPLICATED),
    "ListKeys": Row(Fanout.LOCAL),
    "ExpireKey": Row(Fanout.REPLICATED),
    "RevokeKey": Row(Fanout.REPLICATED),
    # Engines
    "ListEngines": Row(Fanout.LOCAL),
    "WatchEngines": Row(Fanout.LOCAL),
    "DrainEngine": Row(Fanout.COMMAND, Fields(first=("engine",))),
    "ResumeEngine": Row(Fanout.COMMAND, Fields(first=("engine",))),
    "CheckEngines": Row(Fanout.COMMAND, _OUTCOMES),
    "RegisterEngine": Row(Fanout.COMMAND),
    "AddUpstream": Row(Fanout.COMMAND, Fields(concatenated=("upstreams",))),
    "RemoveUpstream": Row(Fanout.COMMAND, Fields(concatenated=("upstreams",))),
    # Requests
    "ListRequests": Row(Fanout.READ, merge.requests),
    "GetRequest": Row(Fanout.READ, merge.timelines),
    "ListTimelines": Row(Fanout.READ, merge.listed_timelines),
    "CancelRequest": Row(Fanout.COMMAND, Fields(summed=("cancelled",))),
    "ListPoison": Row(Fanout.READ, merge.poison),
    "ClearPoison": Row(Fanout.COMMAND, merge.cleared_poison),
    # Models, weights and adapters
    "PauseModel": Row(Fanout.COMMAND, _OUTCOMES),
    "ResumeModel": Row(Fanout.COMMAND, _OUTCOMES),
    "ClearWeights": Row(Fanout.COMMAND, _OUTCOMES),
    "UpdateWeights": Row(Fanout.COMMAND, _OUTCOMES),
    "LoadAdapter": Row(Fanout.COMMAND, _OUTCOMES),
    "UnloadAdapter": Row(Fanout.COMMAND, _OUTCOMES),
    # Scheduler
    "ResetScheduler": Row(
        Fanout.COMMAND, Fields(summed=("dropped",), concatenated=("not_cleared",))
    ),
    "ConfigureShards": Row(Fanout.COMMAND, _OUTCOMES),
    "ExplainRoute": Row(Fanout.LOCAL),
    # Replica
    "GetReplica": Row(Fanout.LOCAL),
    "GetConfig": Row(Fanout.LOCAL),
    "UpdateConfig": Row(Fanout.LOCAL_THEN_COMMAND, Fields(first=("settings",))),
    "GetMetrics": Row(Fanout.LOCAL),
}
