"""A client that checks each delta, output and end as it receives it."""

import json
import re
from collections import Counter

from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import failure_of
from tests.faults.answers import Token, answer, take_in
from tokenplane.v1.profile_pb2 import REACH_INSIDE_CALLS
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND, Request


class Client:
    def __init__(self, world, number, is_poison=False):
        rng = world.rng
        self.world = world
        self.name = f"r{number}"
        self.calm = not world.stormy
        self.choices, self.length = rng.choice((1, 1, 1, 3)), rng.randint(1, 14)
        self.counts = Counter()
        #: By choice, the tokens of the answer that its first token belongs to.
        self.tokens = {}
        self.finished = set()
        self.origin = self.outcome = None
        request = Request(request_id=self.name, stream=rng.random() < 0.75)
        request.chat.messages.add(role="user", content=f"prefix {rng.randrange(4)} " * 300)
        request.chat.messages.add(role="user", content=self.name)
        request.chat.sampling.n, request.chat.sampling.max_tokens = self.choices, self.length
        request.chat.stream_options.include_usage = rng.random() < 0.5
        request.typed_deltas, request.chat.sampling.temperature = True, rng.random() < 0.3
        if request.stream and rng.random() < 0.6:
            request.chat.tools_json, request.hold_tool_calls = "[{}]", rng.random() < 0.7
        if is_poison:
            request = Request(request_id=self.name, stream=request.stream)
            request.chat.messages.add(role="user", content=f"poison {world.stormy}")
            request.chat.user, request.chat.sampling.n = "poison", 1
            request.chat.sampling.max_tokens = 1
        if world.has_background and rng.random() < 0.4:
            request.priority = PRIORITY_BACKGROUND
        self.request = Request.FromString(request.SerializeToString())
        if world.stormy and rng.random() < 0.1:
            request.timeout.FromMilliseconds(rng.randrange(1500))
        self.call = (world.facade or world.replicas[0].inference).start(request, "", self)

    def leave(self):
        self.call.cancel()
        self.outcome = self.outcome or "left"

    def queued(self, is_queued):
        assert self.outcome is None, f"one ending: {self.name} was queued after {self.outcome}"

    def accepted(self, origin):
        assert self.outcome is None, f"one ending: {self.name} accepted after {self.outcome}"
        assert self.origin is None, f"one ending: {self.name} was accepted twice"
        self.origin = origin

    def delta(self, text, token_id, kind=0, timestamp=0.0):
        self.take(0, [Token(kind, text)])

    def output(self, output):
        for choice in output.choices:
            tokens = [Token(REASONING, choice.reasoning_content)]
            tokens += [Token(TEXT, word) for word in re.findall("<.*?>|.+", choice.text)]
            for call in json.loads(choice.tool_calls_json or "[]"):
                kind, function = TOOL_ARGUMENTS + call["index"], call["function"]
                assert ("id" in call) == ("name" in function), f"tokens: {self.name} got {call}"
                tokens.append(Token(kind, function.get("name"), is_name=True))
                tokens.append(Token(kind, function.get("arguments")))
            self.take(choice.index, [token for token in tokens if token.text])
            if choice.finish_reason:
                assert choice.index not in self.finished, f"tokens: {self.name} finished twice"
                self.finished.add(choice.index)

    def take(self, index, tokens):
        assert self.outcome is None, f"one ending: {self.name} got output after {self.outcome}"
        if tokens and index not in self.tokens:
            version, take = self.origin.weights_version, take_in(tokens[0].text)
            self.tokens[index] = answer(self.request, version, index, take)
        expected = self.tokens.get(index, [])[self.counts[index] :][: len(tokens)]
        assert tokens == expected, f"tokens: {self.name} got {tokens}, not {expected}"
        self.counts[index] += len(tokens)
        if (
            self.world.stormy
            and not self.finished
            and self.request.stream
            and self.world.rng.random() < 0.005
        ):
            self.leave()  # From within the call that delivers the token.

    def end(self, end):
        assert self.outcome is None, f"one ending: {self.name} ended again after {self.outcome}"
        failure = failure_of(end)
        self.outcome = failure.label if failure else "ok"
        self.world.history.append((self.world.clock.now(), self.name, self.outcome))
        if self.request.hold_tool_calls and REACH_INSIDE_CALLS not in self.world.reaches:
            for index, tokens in self.tokens.items():
                last = tokens[self.counts[index] - 1]
                assert last.kind < TOOL_ARGUMENTS or last.text == '"}', (
                    f"calls: {self.name} has half"
                )
        if failure is None:
            whole = {
                index: len(answer(self.request, "", index, 0)) for index in range(self.choices)
            }
            assert self.counts == whole, f"tokens: {self.name} ended well with {self.counts}"
            assert self.finished == whole.keys(), f"tokens: {self.name} lacks a finish reason"
