"""A client that checks each thing that it is told, as it is told."""

from collections import Counter

from data_plane.contract.failure import failure_of
from tests.faults.engine import token
from tokenplane.v1.request_pb2 import Request


class Client:
    def __init__(self, world, number):
        rng = world.rng
        self.world = world
        self.name = f"r{number}"
        self.calm = not world.stormy
        self.choices, self.length = rng.choice((1, 1, 1, 3)), rng.randint(1, 14)
        self.counts = Counter()
        self.finished = set()
        self.origin = self.outcome = None
        request = Request(request_id=self.name, stream=rng.random() < 0.75)
        request.chat.messages.add(role="user", content=f"prefix {rng.randrange(4)} " * 300)
        request.chat.sampling.n, request.chat.sampling.max_tokens = self.choices, self.length
        request.chat.stream_options.include_usage = rng.random() < 0.5
        if world.stormy and rng.random() < 0.1:
            request.timeout.FromMilliseconds(rng.randrange(1500))
        self.call = world.plane.start(request, self)

    def leave(self):
        self.call.cancel()
        self.outcome = self.outcome or "left"

    def accepted(self, origin):
        assert self.outcome is None, f"one ending: {self.name} accepted after {self.outcome}"
        assert self.origin is None, f"one ending: {self.name} was accepted twice"
        self.origin = origin

    def delta(self, text, token_id, kind=0, timestamp=0.0):
        self.take(0, text, [token_id])

    def output(self, output):
        for choice in output.choices:
            self.take(choice.index, choice.text, choice.token_ids)
            if choice.finish_reason:
                assert choice.index not in self.finished, f"tokens: {self.name} finished twice"
                self.finished.add(choice.index)

    def take(self, index, text, token_ids):
        assert self.outcome is None, f"one ending: {self.name} got output after {self.outcome}"
        positions = range(self.counts[index], self.counts[index] + len(token_ids))
        version = self.origin.weights_version
        expected = "".join(token(self.name, version, index, at) for at in positions)
        assert text == expected, f"tokens: {self.name} got {text}, not {expected}"
        self.counts[index] += len(token_ids)
        if (
            self.world.stormy
            and not self.finished
            and self.call.streamed
            and self.world.rng.random() < 0.005
        ):
            self.leave()  # From within the call that delivers the token.

    def end(self, end):
        assert self.outcome is None, f"one ending: {self.name} ended again after {self.outcome}"
        failure = failure_of(end)
        self.outcome = failure.label if failure else "ok"
        self.world.history.append((self.world.clock.now(), self.name, self.outcome))
        if failure is None:
            whole = dict.fromkeys(range(self.choices), self.length)
            assert self.counts == whole, f"tokens: {self.name} ended well with {self.counts}"
            assert self.finished == whole.keys(), f"tokens: {self.name} lacks a finish reason"
