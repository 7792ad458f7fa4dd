"""Carrying out an operator's commands on an engine."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from data_plane.sdk.attempt import Attempt
from data_plane.sdk.memory import Memory, Remembered
from data_plane.transport.failure import Failure
from data_plane.transport.steps import StepOutbox
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest, Command, Proceed, Start, UpdateWeights

if TYPE_CHECKING:
    from data_plane.sdk.host import EngineHost

# After these, the engine has not touched its weights.
_UNTOUCHED = (error.REASON_UNSUPPORTED, error.REASON_INVALID_REQUEST)
_CHECK_SECONDS = 600


class Commands:
    def __init__(self, host: EngineHost, memory: Memory) -> None:
        self._host = host
        self._engine = host.engine
        self._news = news = host.news
        self._memory = memory
        self._weights = asyncio.Lock()
        self._checks: set[asyncio.Timeout] = set()
        state = memory.read()
        news.set_condition(
            drained=state.drained, drain_reason=state.drain_reason, paused=state.paused
        )
        if state.started_with == news.started_with:
            news.set_version(state.weights_version)

    async def obey(self, command: Command) -> None:
        match command.WhichOneof("action"):
            case "drain":
                self._news.set_condition(drained=True, drain_reason=command.drain.reason)
                await self._halt("drained", command.drain.wait)
            case "pause":
                self._news.set_condition(paused=True)
                await self._halt("paused", command.pause.wait)
            case "resume":
                await self._proceed(command.resume, drained=False, drain_reason="")
            case "unpause":
                await self._proceed(command.unpause, paused=False)
            case "clear_cache":
                await self._engine.clear_cache()
                self._news.cache_cleared()
            case "clear_weights":
                async with self._weights:
                    await self._with_weights_out(self._engine.clear_weights)
            case "update_weights":
                await self._update_weights(command.update_weights)
            case "check":
                await self._check()
            case "shards":
                await self._engine.configure_shards(command.shards)
            case "load_adapter":
                adapter = command.load_adapter
                await self._engine.load_adapter(adapter.name, adapter.source)
            case "unload_adapter":
                await self._engine.unload_adapter(command.unload_adapter.name)
            case _:
                raise Failure(error.REASON_UNSUPPORTED, "this engine does not know the command")

    async def _halt(self, flag: str, wait: bool) -> None:
        self._remember()
        if wait:
            await self._host.idle(unless=lambda: not getattr(self._news.condition, flag))
            if not getattr(self._news.condition, flag):
                raise Failure(error.REASON_CANCELLED, "the engine was resumed meanwhile")

    async def _proceed(self, proceed: Proceed, **condition: bool | str) -> None:
        news = self._news
        version = proceed.weights_version
        if proceed.HasField("weights_version") and version != news.current.weights_version:
            try:
                await self._engine.clear_cache()  # KV from the old weights is wrong for the new.
                news.cache_cleared()
            except Failure as failure:
                if failure.reason != error.REASON_UNSUPPORTED:
                    raise
            news.set_version(version)
        news.set_condition(**condition)
        self._remember()
        self._host.work_changed()

    async def _update_weights(self, update: UpdateWeights) -> None:
        async with self._weights:
            await self._with_weights_out(lambda: self._engine.update_weights(update.source))
            if update.HasField("weights_version"):
                self._news.set_version(update.weights_version)
                self._remember()
            self._news.set_condition(weights_out=False)

    async def _with_weights_out(self, change: Callable[[], Awaitable[None]]) -> None:
        were_out = self._news.condition.weights_out
        self._news.set_condition(weights_out=True)
        for limit in self._checks:  # New weights may be the cure for a check that hangs.
            if not limit.expired():
                limit.reschedule(0)
        await self._host.idle()
        try:
            await change()
        except Failure as failure:
            if failure.reason in _UNTOUCHED:
                self._news.set_condition(weights_out=were_out)
            raise
        self._news.cache_cleared()

    async def _check(self) -> None:
        if self._news.condition.weights_out:
            raise Failure(error.REASON_UNAVAILABLE, "the engine's weights are out")
        try:
            async with asyncio.timeout(_CHECK_SECONDS) as limit:
                self._checks.add(limit)
                await self._host.spawn(self._generate_a_token())
        except TimeoutError:
            raise Failure(error.REASON_TIMEOUT, "the check was given up") from None
        finally:
            self._checks.discard(limit)

    async def _generate_a_token(self) -> None:
        with contextlib.suppress(NotImplementedError):
            await self._engine.check()
            return
        if not (models := self._news.current.models):
            raise Failure(error.REASON_UNAVAILABLE, "the engine has no model")
        start = Start(model=models[0].local_name or models[0].name)
        start.request.chat.model = start.model
        start.request.chat.messages.add(role="user", content="Hello")
        start.request.chat.sampling.max_tokens = 1
        attempt = Attempt(start, StepOutbox(AttachRequest))
        await self._engine.generate(attempt)
        if not attempt.answered:
            raise Failure(error.REASON_ENGINE_FAILED, "the engine generated nothing")

    def _remember(self) -> None:
        news = self._news
        state = Remembered(news.condition.drained, news.condition.drain_reason)
        if self._engine.external_weights:
            state.paused = news.condition.paused
            if news.commanded_version is not None:
                state.weights_version = news.commanded_version
                state.started_with = news.started_with
        self._memory.write(state)
