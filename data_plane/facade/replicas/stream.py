"""A facade's multiplexed stream to one replica."""

import asyncio
import itertools
from typing import Protocol

import grpc

from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink
from data_plane.wire.outbox import Assembler
from data_plane.wire.request_outbox import RequestOutbox
from data_plane.wire.steps import deliver
from tokenplane.v1.inference_pb2 import (
    MultiplexRequest,
    MultiplexResponse,
)

# How long a replica may be silent, and how long a call waits while there is none.
PATIENCE_SECONDS = 10


class MovableSink(ClientSink, Protocol):
    def move(self, why: Failure) -> None:
        """Go on with another replica."""


class ReplicaStream:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.outbox = RequestOutbox(MultiplexRequest)
        self.calls: dict[int, MovableSink] = {}
        self.ids = itertools.count(1)
        self.fragments = Assembler()
        self.stopping = self.reads_json_messages = self.resumes_parsed_output = False
        self._silent_seconds = 0

    def receive(self, data: bytes) -> None:
        self._silent_seconds = 0
        frame = MultiplexResponse.FromString(data)
        self.stopping |= frame.stopping
        self.reads_json_messages |= frame.reads_json_messages
        self.resumes_parsed_output |= frame.resumes_parsed_output
        if frame.HasField("step"):
            deliver(frame.step, self.calls, held=lambda id: self.calls[id].held())
        elif frame.fragment.id in self.calls and (whole := self.fragments.add(frame.fragment)):
            self.receive(whole)

    async def fall_silent(self) -> None:
        while self._silent_seconds < PATIENCE_SECONDS:
            await asyncio.sleep(1)
            self._silent_seconds += 1
