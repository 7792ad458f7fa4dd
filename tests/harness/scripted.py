"""An engine that a test controls, and a client that records what it receives."""

import asyncio

from data_plane.contract.failure import failure_of
from data_plane.sdk.engine import Engine
from tests.harness.waiting import until
from tokenplane.v1.profile_pb2 import Abilities, Model, Profile
from tokenplane.v1.request_pb2 import Request


async def greet(attempt):
    await attempt.send("hello", 1)
    attempt.usage(1, 1)


async def hang(attempt):
    await asyncio.Future()


def raising(failure):
    async def script(attempt):
        raise failure

    return script


def counting(total=10, stop_at=None, then=hang):
    """Says "0 1 2 ...", from where a resumed answer stands. At `stop_at` it runs `then`."""

    async def script(attempt):
        begin = len(attempt.resume.choices[0].token_ids) if attempt.resume else 0
        for position in range(begin, total):
            if position == stop_at:
                await then(attempt)
            await attempt.send(f"{position} ", position)
        attempt.usage(1, total)

    return script


def counted(total=10):
    return "".join(f"{position} " for position in range(total))


class Scripted(Engine):
    def __init__(self, script=greet, model="m", context_limit=0, **profile):
        self.script = script
        defaults = {
            "models": [Model(name=model, context_limit=context_limit)],
            "abilities": Abilities(resumes=True),
        }
        self.profile = Profile(**defaults | profile)
        self.attempts, self.released = [], []
        self.running = 0

    async def describe(self):
        return self.profile

    async def watch(self, report):
        self.report = report

    async def generate(self, attempt):
        self.attempts.append(attempt)
        self.running += 1
        try:
            await self.script(attempt)
        finally:
            self.running -= 1

    async def release(self, ticket, picked_up):
        self.released.append((ticket, picked_up))
        return picked_up


def chat(content="hi", stream=True, model=None, **fields):
    request = Request(stream=stream, request_id="test", chat={"model": model, **fields})
    request.chat.messages.add(role="user", content=content)
    return request


class Asked:
    """Starts a request on an `Inference` interface. Awaiting it waits for the ending."""

    def __init__(self, inference, request=None, api_key=""):
        self.origin = self.ending = self.failure = None
        self.said = ""
        self.outputs = []
        self.call = inference.start(request or chat(), api_key, self)

    def queued(self, is_queued):
        pass

    def accepted(self, origin):
        assert self.origin is None
        self.origin = origin

    def delta(self, text, token_id, kind=0, timestamp=0.0):
        self.said += text

    def output(self, output):
        self.outputs.append(output)
        self.said += "".join(choice.text for choice in output.choices)

    def end(self, end):
        assert self.ending is None
        self.ending, self.failure = end, failure_of(end)

    @property
    def outcome(self):
        return self.failure.label if self.failure else "ok"

    async def says(self, text):
        await until(lambda: self.said == text or self.ending is not None)
        assert self.said == text, self.failure

    def __await__(self):
        yield from until(lambda: self.ending is not None).__await__()
        return self
