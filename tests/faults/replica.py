"""A real control plane, and a facade's real stream to it."""

from random import Random

from control_plane.plane import ControlPlane
from control_plane.services.direct import DirectInference
from control_plane.services.ingress import Ingress
from control_plane.services.multiplex import Multiplex
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.facade.replicas.stream import ReplicaStream
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from tests.faults.wire import Wire, pump


class Replica:
    """One life of it."""

    def __init__(self, world, settings, routing):
        self.world, self.alive, self.stream = world, True, None
        self.plane = ControlPlane(
            settings, routing, world.clock, Random(world.rng.random()), [world]
        )
        self.inference = DirectInference(self.plane, Access(AccessSettings()), responses=None)
        self.budget = Budget(ProcessSettings())
        self.connect()

    def connect(self):
        if not self.alive or self.stream or not (facade := self.world.facade):
            return
        self.multiplex = Multiplex(self.inference, "", Ingress(ProcessSettings(), self.budget, ()))
        stream = self.stream = ReplicaStream(facade.served_changed)
        stream.receive(self.multiplex.outbox.take())
        self.wires = Wire(self.world, self.multiplex.receive), Wire(self.world, stream.receive)
        pump(self.world, stream.outbox, self.wires[0])
        pump(self.world, self.multiplex.outbox, self.wires[1])
        facade.joined(stream)

    def disconnect(self):
        """Each end notices in its own time."""
        world, stream, self.stream = self.world, self.stream, None
        if stream:
            for wire in self.wires:
                wire.cut = True
            world.clock.call_later(world.rng.uniform(0, 0.5), lambda: world.facade.lost(stream))
            world.clock.call_later(world.rng.uniform(0, 0.5), self.multiplex.close)

    def die(self):
        self.alive = False
        self.disconnect()
        for engine in self.world.engines.values():
            for session in engine.open_sessions:
                if session.seen_as in self.plane.registry.engines.values():
                    session.partition()
        self.plane.close()
