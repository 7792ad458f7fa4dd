"""Executes admin commands on an engine: drain, pause, weight updates and health checks."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine
from data_plane.sdk.label import Label
from data_plane.sdk.state import EngineState
from data_plane.sdk.state_file import SavedState, StateFile
from data_plane.sdk.workload import Workload
from data_plane.wire.steps import StepOutbox
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import AttachRequest, Command, Proceed, Start, UpdateWeights

# A failure with one of these reasons means that the engine's weights are unchanged.
_WEIGHTS_UNCHANGED = (error.REASON_UNSUPPORTED, error.REASON_INVALID_REQUEST)
_CHECK_SECONDS = 600


class Commands:
    def __init__(
        self, engine: Engine, state: EngineState, workload: Workload, file: StateFile
    ) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._engine, self._state, self._workload, self._file = engine, state, workload, file
        self._weights = asyncio.Lock()
        self._checks: set[asyncio.Timeout] = set()
        saved = file.read()
        state.set_condition(
            drained=saved.drained, drain_reason=saved.drain_reason, paused=saved.paused
        )
        state.on_label_change = self._save
        if saved.weights_version is not None and saved.started_with == state.started_with:
            state.set_label(Label(saved.weights_version, saved.weights_identities, saved.instance))

    def spawn(self, command: Coroutine[Any, Any, None]) -> None:
        """Run a command in a task that outlives its link, so weights are never left half loaded."""
        task = asyncio.create_task(command)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def execute(self, command: Command) -> None:
        match command.WhichOneof("action"):
            case "drain":
                self._state.set_condition(drained=True, drain_reason=command.drain.reason)
                await self._halt("drained", command.drain.wait)
            case "pause":
                self._state.set_condition(paused=True)
                await self._halt("paused", command.pause.wait)
            case "resume":  # Undoes a drain.
                await self._proceed(command.resume, drained=False, drain_reason="")
            case "unpause":
                await self._proceed(command.unpause, paused=False)
            case "clear_cache":
                await self._engine.clear_cache()
                self._state.cache_cleared()
            case "clear_weights":
                async with self._weights:
                    await self._change_weights(self._engine.clear_weights)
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
                raise Failure(error.REASON_UNSUPPORTED, "this engine does not support the command")

    async def _halt(self, flag: str, wait: bool) -> None:
        self._save()
        if not wait:
            return

        def holds() -> bool:
            return bool(getattr(self._state.condition, flag))

        await self._workload.until(lambda: self._workload.is_idle() or not holds())
        if not holds():
            raise Failure(error.REASON_CANCELLED, "the engine was resumed meanwhile")

    async def _proceed(self, proceed: Proceed, **condition: bool | str) -> None:
        state = self._state
        version = proceed.weights_version
        if proceed.HasField("weights_version"):
            await self._engine.refresh_profile()
        if proceed.HasField("weights_version") and version != state.current.weights_version:
            try:
                await self._engine.clear_cache()  # KV computed with the old weights is invalid.
                state.cache_cleared()
            except Failure as failure:
                if failure.reason != error.REASON_UNSUPPORTED:
                    raise
            state.set_version(version, pushed=True)
        state.set_condition(**condition)
        self._save()
        self._workload.changed()

    async def _update_weights(self, update: UpdateWeights) -> None:
        async with self._weights:
            await self._change_weights(lambda: self._engine.update_weights(update.source))
            if update.HasField("weights_version"):
                await self._engine.refresh_profile()
                self._state.set_version(update.weights_version, pushed=False)
                self._save()
            self._state.set_condition(weights_out=False)

    async def _change_weights(self, change: Callable[[], Awaitable[None]]) -> None:
        were_out = self._state.condition.weights_out
        self._state.set_condition(weights_out=True)
        # Abort running health checks: new weights may fix one that hangs.
        for limit in self._checks:
            if not limit.expired():
                limit.reschedule(0)
        await self._workload.until(self._workload.is_idle)
        try:
            await change()
        except Failure as failure:
            if failure.reason in _WEIGHTS_UNCHANGED:
                self._state.set_condition(weights_out=were_out)
            raise
        self._state.cache_cleared()

    async def _check(self) -> None:
        if self._state.condition.weights_out:
            raise Failure(error.REASON_UNAVAILABLE, "the engine's weights are not loaded")
        try:
            async with asyncio.timeout(_CHECK_SECONDS) as limit:
                self._checks.add(limit)
                await self._workload.spawn(self._generate_one_token())
        except TimeoutError:
            raise Failure(
                error.REASON_TIMEOUT, "the health check timed out or was aborted"
            ) from None
        finally:
            self._checks.discard(limit)

    async def _generate_one_token(self) -> None:
        with contextlib.suppress(NotImplementedError):
            await self._engine.check()
            return
        if not (models := self._state.current.models):
            raise Failure(error.REASON_UNAVAILABLE, "the engine has no model")
        start = Start(model=models[0].local_name or models[0].name)
        start.request.chat.model = start.model
        start.request.chat.messages.add(role="user", content="Hello")
        start.request.chat.sampling.max_tokens = 1
        attempt = Attempt(start, StepOutbox(AttachRequest))
        await self._engine.generate(attempt)
        if not attempt.answered:
            raise Failure(error.REASON_ENGINE_FAILED, "the engine generated nothing")

    def _save(self) -> None:
        state = self._state
        saved = SavedState(state.condition.drained, state.condition.drain_reason)
        if self._engine.external_weights:
            saved.paused = state.condition.paused
            if label := state.label:
                saved.weights_version = label.version
                saved.weights_identities, saved.instance = label.identities, label.instance
                saved.started_with = state.started_with
        self._file.write(saved)
