"""A fleet with a facade, to which tests attach engines through sidecars."""

import asyncio
import contextlib
import json
from dataclasses import dataclass

import aiohttp

from control_plane.jobs.observer import Observer
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.settings import SidecarSettings
from tests.harness.fleet import Fleet, take
from tests.sidecar.mocks.openai import MODEL

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Tell me a story"}]
WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}


@dataclass
class Reply:
    status: int
    headers: object
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def chunks(self):
        if "event-stream" not in self.headers["content-type"]:
            return [self.json]
        lines = [line for line in self.raw.split(b"\n") if line.startswith(b"data: {")]
        return [json.loads(line[6:]) for line in lines]

    @property
    def error(self):
        return self.chunks[-1].get("error")

    @property
    def choices(self):
        """Each choice's text and finish reasons, from a stream or a plain answer."""
        texts, finishes = {}, {}
        for choice in (each for chunk in self.chunks for each in chunk.get("choices", ())):
            message = choice.get("delta") or choice.get("message") or {}
            text = message.get("content") or choice.get("text") or ""
            texts[choice["index"]] = texts.get(choice["index"], "") + text
            reasons = finishes.setdefault(choice["index"], [])
            reasons += [choice["finish_reason"]] if choice.get("finish_reason") else []
        return [(texts[index], *finishes[index]) for index in sorted(texts)]

    @property
    def text(self):
        return self.choices[0][0]

    @property
    def shows_ids(self):
        return b'token_ids":[' in self.raw

    @property
    def counts(self):
        [usage] = [chunk["usage"] for chunk in self.chunks if chunk.get("usage")]
        return usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]


class Endings(Observer, list):
    """The last event of each attempt that ended well."""

    def attempt_ended(self, attempt, failure):
        if failure is None:
            self.append(attempt.ending)


class Rig:
    def __init__(self, stack, fleet, url, http):
        self._stack, self.fleet, self.url, self.http = stack, fleet, url, http
        self.endings = Endings()
        fleet.plane.observers.append(self.endings)

    @classmethod
    async def start(cls, stack, facade=None, **settings):
        fleet = await stack.enter_async_context(Fleet(**{"retry_delay": 0} | settings))
        url = await fleet.facade(**facade or {})
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        return cls(stack, fleet, url, await stack.enter_async_context(http))

    async def serve(self, mock, **options):
        """Mocks of all kinds report the same weights, unless a test has given them others."""
        for entry in getattr(mock, "models", ()):
            entry.setdefault("root", "/models/toy")
        self._stack.push_async_callback(mock.stop)
        return await mock.start(**options)

    async def attach(self, engine, **settings):
        """Takes a mock, which is started if need be, or a process. Settings of either kind."""
        if not hasattr(engine, "url"):
            await self.serve(engine)
        sidecar = take(SidecarSettings, settings)
        engine.host = await self.fleet.add(
            Sidecar(engine.url, sidecar, LinkSettings(**settings)), **settings
        )
        getattr(engine, "seen", []).clear()  # What the sidecar tried when it met the engine.
        return engine

    def seen_as(self, engine):
        """The control plane's entry for an attached engine."""
        return self.fleet.plane.registry.engines[engine.host.state.current.name]

    def open(self, path=CHAT, engine=None, headers=None, **body):
        """Ask the facade, or `engine` directly."""
        prompt = {CHAT: {"messages": MESSAGES}, COMPLETIONS: {"prompt": "A story?"}}.get(path, {})
        url = (engine or self).url + path
        return self.http.post(url, json={"model": MODEL} | prompt | body, headers=headers)

    async def ask(self, path=CHAT, **body):
        async with self.open(path, **body) as reply:
            return Reply(reply.status, reply.headers, await reply.read())

    @contextlib.asynccontextmanager
    async def asking(self, path=CHAT, **body):
        """A client that waits for its answer, and leaves at the end of the block."""
        task = asyncio.create_task(self.ask(path, **body))
        yield task
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
