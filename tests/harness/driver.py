"""An SDK engine without a link, for tests that steer single attempts."""

import asyncio
import contextlib
import json

from data_plane.codec.requests import decode_request
from data_plane.contract.requests import generation_of
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.engine_pb2 import Start
from tokenplane.v1.output_pb2 import Choice
from tokenplane.v1.request_pb2 import Progress, Resume


class Reply:
    """A running attempt and what it has sent. Awaiting it gives itself, or raises its Failure."""

    def __init__(self, engine, start):
        self.deltas = []
        self.outputs = []
        self.was_accepted = False
        self.counted_prompt = None
        self.attempt = Attempt(start, _Outbox(self))
        self.ending = self.attempt.ending
        self.task = asyncio.create_task(engine.generate(self.attempt))

    def __await__(self):
        yield from self.task.__await__()
        return self

    async def cancel(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    def text(self, choice=0):
        return progress_of(self.deltas, choice).text

    def tokens(self, choice=0):
        return list(progress_of(self.deltas, choice).token_ids)

    def finish_reason(self, choice=0):
        return progress_of(self.deltas, choice).finish_reason


def progress_of(deltas, choice):
    own = [delta for delta in deltas if delta.index == choice]
    return Progress(
        index=choice,
        text="".join(delta.text for delta in own),
        token_ids=[token for delta in own for token in delta.token_ids],
        finish_reason="".join(delta.finish_reason for delta in own),
    )


def resume_after(deltas):
    """What a client that got these deltas asks of the next engine."""
    choices = sorted({delta.index for delta in deltas})
    return Resume(choices=[progress_of(deltas, choice) for choice in choices])


class Driver:
    """Starts attempts, and stands in for the engine's Report."""

    def __init__(self, engine, profile):
        self.engine = engine
        self.described = profile
        self.cached = set()
        self.loads = []

    def ask(self, prompt=None, *, hashes=(), leg=None, resume=None, **body):
        """Start a completion, or with `messages` a chat. The other keywords are JSON fields."""
        kind = "chat" if "messages" in body else "completion"
        if kind == "completion":
            body["prompt"] = prompt
        request = decode_request(kind, json.dumps(body).encode())
        if resume is not None:
            generation_of(request).resume.CopyFrom(resume)
        seed = generation_of(request).sampling.seed
        return Reply(self.engine, Start(request=request, seed=seed, prefix_hashes=hashes, leg=leg))

    def profile(self, profile):
        self.described = profile

    def load(self, load):
        self.loads.append(load)

    def stored(self, hashes):
        self.cached.update(hashes)

    def evicted(self, hashes):
        self.cached.difference_update(hashes)


@contextlib.asynccontextmanager
async def driven(engine):
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        driver = Driver(engine, await engine.describe())
        stack.callback(asyncio.create_task(engine.watch(driver)).cancel)
        await asyncio.sleep(0)
        yield driver


class _Outbox:
    def __init__(self, reply):
        self._reply = reply

    def accepted(self, id, origin):
        self._reply.was_accepted = True

    def counted(self, id, prompt_tokens):
        self._reply.counted_prompt = prompt_tokens

    def delta(self, id, text, token_id, kind, timestamp):
        self._reply.deltas.append(Choice(index=0, text=text, token_ids=[token_id]))

    def output(self, id, output):
        self._reply.outputs.append(output)
        self._reply.deltas += output.choices
