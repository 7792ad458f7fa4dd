"""Feeds each rank's `Mirror` with that rank's KV events and with the prompts sent to it."""

import asyncio
import contextlib
import importlib.util
import logging
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from data_plane.contract.failure import Failure, StartupError
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Report
from data_plane.sidecar.parts.discovery import Discovery
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.probe.kv_events.batch import Event, packed
from data_plane.sidecar.probe.kv_events.mirror import Mirror, Prompt
from data_plane.sidecar.upstream.request import UpstreamRequest, prompts_of

log = logging.getLogger("tokenplane.sidecar")

_EXTRA = "install Tokenplane with its extra `kv-events`"
# How long after an answer ends its prompt's events may still arrive.
_SETTLE_SECONDS = 0.5


async def find_sources(discovery: Discovery) -> list[Source]:
    """The event source of each rank. Empty if the events are unavailable."""
    setting, address = discovery.upstream.settings.kv_events, discovery.upstream.address
    sources: list[Source] = []
    if not setting:
        with contextlib.suppress(Failure):
            sources = await discovery.kv_event_sources()
    elif setting != "off":
        sources = Source.parse(setting).for_ranks(discovery.ranks)
    if sources and importlib.util.find_spec("zmq") is None:
        if setting:
            raise StartupError(f"--kv-events needs pyzmq: {_EXTRA}")
        log.warning("%s publishes KV events; to follow them, %s", address, _EXTRA)
        return []
    if sources and len(sources) != max(discovery.ranks, 1):
        log.warning("%s does not publish KV events for each of its ranks", address)
        return []
    return [each.with_engine_host(address) for each in sources]


class Follower:
    """Subscribes to one engine's KV events. `changed` is called when `is_exact` changes."""

    def __init__(self, changed: Callable[[], None]) -> None:
        #: Whether any event has arrived. Trusting a silent socket would leave the index empty.
        self.is_exact = False
        self._changed = changed
        self._mirrors: list[Mirror] = []
        self._tasks: set[asyncio.Task[None]] = set()

    def follow(self, sources: list[Source], report: Report) -> None:
        """Subscribe to these sources, and discard all earlier state."""
        self.stop()
        self._set_exact(False)
        self._mirrors = [Mirror(report, rank) for rank in range(len(sources))]
        for source, mirror in zip(sources, self._mirrors, strict=True):
            from data_plane.sidecar.probe.kv_events.subscriber import Subscriber

            self._spawn(Subscriber(source, partial(self._apply, mirror), mirror.forget).run())

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        for mirror in self._mirrors:
            mirror.forget()

    def watch(self, attempt: Attempt) -> "Watch | None":
        """Start tracking an attempt's prompt. None without prefix hashes or an event source."""
        if not self._mirrors or (rank := attempt.rank or 0) >= len(self._mirrors):
            return None
        hashes = attempt.prefix_hashes[:]
        return Watch(self._mirrors[rank], Prompt(hashes), self._spawn) if hashes else None

    def _apply(self, mirror: Mirror, events: list[Event]) -> None:
        if events and not self.is_exact:
            log.info("following the engine's KV events")
            self._set_exact(True)
        mirror.apply(events)

    def _set_exact(self, is_exact: bool) -> None:
        if self.is_exact != is_exact:
            self.is_exact = is_exact
            self._changed()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task


class Watch:
    """Tracks one attempt's prompt, from the attempt's start until its KV events have arrived."""

    def __init__(
        self,
        mirror: Mirror,
        prompt: Prompt,
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        self._mirror, self._prompt, self._spawn = mirror, prompt, spawn
        self._tokenizing: asyncio.Task[None] | None = None

    def get_ids(self, tokenizer: Tokenizer, request: UpstreamRequest, model: str) -> None:
        """Get the prompt's token ids from the stream, or else from a parallel tokenize request."""
        if request.body.get("stream") and request.body.get("return_token_ids"):
            request.on_prompt_ids = self._take_ids
        elif self._tokenizing is None:
            body = dict(request.body)
            self._tokenizing = self._spawn(self._tokenize(tokenizer, request.kind, body, model))

    def end(self, computed: bool) -> None:
        self._spawn(self._settle(computed))

    async def _tokenize(
        self, tokenizer: Tokenizer, kind: str, body: dict[str, Any], model: str
    ) -> None:
        with contextlib.suppress(Failure, TypeError):
            if kind == "chat":
                self._take_ids(await tokenizer.chat_ids(body))
            else:
                self._take_ids(await tokenizer.ids_of(model, prompts_of(body)[0]))

    def _take_ids(self, ids: list[int]) -> None:
        if not self._prompt.ids and (as_bytes := packed(ids)):
            self._prompt.ids = as_bytes
            self._mirror.look_for(self._prompt)

    async def _settle(self, computed: bool) -> None:
        await asyncio.sleep(_SETTLE_SECONDS if computed else 0)
        if self._tokenizing is not None:
            self._tokenizing.cancel()
        self._mirror.settle(self._prompt, computed)
