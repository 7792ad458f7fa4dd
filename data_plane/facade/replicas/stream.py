"""A facade's multiplexed stream to one replica."""

import asyncio
import itertools
import math
from collections.abc import Callable
from typing import Protocol

from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.contract.names import MAX_NAME_CHARACTERS
from data_plane.wire.outbox import Assembler
from data_plane.wire.request_outbox import RequestOutbox
from data_plane.wire.steps import deliver
from data_plane.wire.version import check_wire_version
from tokenplane.v1.inference_pb2 import (
    MultiplexRequest,
    MultiplexResponse,
)
from tokenplane.v1.process_pb2 import ReplicaCard
from tokenplane.v1.step_pb2 import Event

# How long a replica may be silent, and how long a call waits while no replica is connected.
REPLICA_TIMEOUT_SECONDS = 10


class MovableSink(ClientSink, Protocol):
    def move(self, why: Failure) -> None:
        """Fail over to another replica."""

    def reconsider(self) -> None:
        """Called after the models that the replicas serve have changed."""


class ReplicaStream:
    def __init__(self, on_served: Callable[[], None]) -> None:
        # The replica's signed announcement. Empty if this facade lacks the admin secret.
        self.announcement = ReplicaCard()
        # The models that the replica can serve. None if the facade's key is limited to some.
        self.served: frozenset[str] | None = None
        self._caseless: frozenset[str] = frozenset()
        self._on_served = on_served
        # Whether the replica requires API keys, and how often it has reported a change to them.
        self.requires_key, self.key_changes = False, 0
        # When the replica last rejected a call because of overload.
        self.shed_at = -math.inf
        self.outbox = RequestOutbox(MultiplexRequest)
        self.calls: dict[int, MovableSink] = {}
        self.ids = itertools.count(1)
        self.fragments = Assembler()
        self.stopping = False
        self._is_checked = False
        self._silent_seconds = 0

    def receive(self, data: bytes) -> None:
        """Handle one frame. Raises Failure or DecodeError, which ends the stream."""
        self._silent_seconds = 0
        frame = MultiplexResponse.FromString(data)
        if not self._is_checked:
            check_wire_version("the control plane", frame.wire_version)
            self._is_checked = True
        self.stopping |= frame.stopping
        if frame.HasField("card"):
            self.announcement = frame.card
        if frame.HasField("requires_key"):
            self.requires_key, self.key_changes = frame.requires_key, self.key_changes + 1
        if frame.HasField("served"):
            self.served = frozenset(frame.served.names)
            self._caseless = frozenset(frame.served.caseless_names)
            self._on_served()
        if frame.HasField("step"):
            deliver(frame.step, self.calls, queued=self._queued, dequeued=self._dequeued)
        elif frame.fragment.id in self.calls and (whole := self.fragments.add(frame.fragment)):
            self.receive(whole)

    def serves(self, model: str) -> bool:
        """Whether the replica has reported that it can serve `model`."""
        return model in (self.served or ()) or model[:MAX_NAME_CHARACTERS].lower() in self._caseless

    def _queued(self, event: Event) -> None:
        self.calls[event.id].queued(True)

    def _dequeued(self, event: Event) -> None:
        self.calls[event.id].queued(False)

    async def wait_for_timeout(self) -> None:
        while self._silent_seconds < REPLICA_TIMEOUT_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1
