"""A connection under the virtual clock."""

from collections import deque


class Wire:
    """One direction of a stream: frames keep their order, and take a random time."""

    def __init__(self, world, receive):
        self.world, self.receive = world, receive
        self.frames = deque()
        self.cut = False

    def send(self, frame):
        self.frames.append(frame)
        slow = self.world.stormy and self.world.rng.random() < 0.03
        self.world.clock.call_later(self.world.rng.uniform(0, 0.4 if slow else 0.01), self.arrive)

    def arrive(self):
        frame = self.frames.popleft()
        if not self.cut:
            self.receive(frame)


def pump(world, outbox, wire):
    """Send an outbox's frames as they come."""
    for frame in outbox.frames():
        wire.send(frame)
    outbox.when_ready(lambda: world.clock.call_later(0, lambda: pump(world, outbox, wire)))
