"""`tokenplane rollout`: drain, reload, check and resume, one engine at a time.

The rollout keeps no state of its own. An engine's weights version shows whether it has been
updated, and its drain reason shows whether an interrupted rollout left it drained. So the command
can be run again from any machine.
"""

import asyncio
import itertools
import time
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.weights import weights_versions
from data_plane.contract.wording import counted
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import cell
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import ModelSettings, OutputSettings, RolloutSettings
from tokenplane.v1 import admin_pb2
from tokenplane.v1.admin_pb2 import EngineStatus, Outcome
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST
from tokenplane.v1.profile_pb2 import ROLE_MIXED

DRAIN_REASON = "rollout"


async def rollout(config: Configuration, admin: Admin) -> None:
    model = config.get(ModelSettings).model or _only_model((await admin.fleet()).engines)
    console = Console(stderr=True, soft_wrap=True)
    progress = Progress(
        BarColumn(20),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=console,
        disable=not console.is_terminal,
        transient=True,
    )
    run = Rollout(admin, model, config.get(RolloutSettings), progress)
    as_json = config.get(OutputSettings).json
    try:
        with progress:
            await run.run()
    finally:
        if as_json:
            print_json({"model": model, "weightsVersion": run.version, "engines": run.results})
    if not as_json:
        print(printable(f"{model} is at {run.version} on {counted(len(run.results), 'engine')}."))


class Rollout:
    def __init__(
        self, admin: Admin, model: str, settings: RolloutSettings, progress: Progress
    ) -> None:
        self.version = settings.weights_version or time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        # By engine: "updated", "updated, left drained", "skipped", "failed" or "not reached".
        self.results: dict[str, str] = {}
        self._retry_hint = (
            f"To continue, run the rollout again with --weights-version {self.version}"
        )
        self._admin = admin
        self._model = model
        self._settings = settings
        self._progress = progress
        self._task = progress.add_task("")

    async def run(self) -> None:
        await self._check_sources()
        # Repeat until no engine is left, because engines may join during the rollout.
        while engines := [e for e in await self._engines() if e.profile.name not in self.results]:
            names = [engine.profile.name for engine in update_order(engines)]
            self.results |= dict.fromkeys(names, "not reached")
            self._progress.update(self._task, total=len(self.results))
            for name in names:
                self.results[name] = "failed"
                self.results[name] = await self._update(name)
                self._print(f"{name}: {self.results[name]}")
                self._progress.advance(self._task)
        if not self.results:
            raise UsageError(
                f"no engine serves {self._model!r}; tokenplane status lists the models"
            )
        for engine in await self._engines():
            if engine.profile.weights_version != self.version:
                self.results[engine.profile.name] = "failed"
                raise StartupError(
                    f"{engine.profile.name} has restarted with other weights. {self._retry_hint}"
                )

    async def _check_sources(self) -> None:
        """Refuse to give one generated version to engines that would reload different weights."""
        if self._settings.weights_version or self._settings.source:
            return
        profiles = [engine.profile for engine in await self._engines()]
        unlabelled = [each for each in profiles if not each.weights_version]
        if len({weights_versions(each).get(self._model) for each in unlabelled}) > 1:
            raise UsageError(
                f"the engines of {self._model!r} report different weights; give --source to load "
                "the same on all, or --weights-version to declare them equal"
            )

    async def _update(self, name: str) -> str:
        before = await self._engine(name)
        current = before.profile.weights_version == self.version
        if current and not _drained_by_rollout(before) and not before.condition.weights_out:
            return "skipped"
        drained_by_operator = before.condition.drained and not _drained_by_rollout(before)
        step = "drain"
        try:
            if not drained_by_operator:
                await self._drain(before)
            step = "reload"
            await self._reload(name)
            step = "check"
            await self._check(name)
            # Keep an operator's drain, including one that began during the update.
            if not _drained_by_rollout(await self._engine(name)):
                return "updated, left drained"
            step = "resume"
            await self._resume(name)
        except Failure as failure:
            left = await self._recover(before)
            cause = f"{name} failed to {step}: {failure.message.rstrip('.')}"
            raise StartupError(f"{cause}. It is {left}. {self._retry_hint}") from None
        except asyncio.CancelledError:
            self._print(f"Interrupted, with {name} drained. {self._retry_hint}")
            raise
        return "updated"

    async def _drain(self, engine: EngineStatus) -> None:
        name, roles = engine.profile.name, (engine.profile.role, ROLE_MIXED)
        if not any(
            other.state == "ready" and other.profile.role in roles and other.profile.name != name
            for other in await self._engines()
        ):
            self._print(
                f"No other engine can serve in place of {name}; requests wait while it reloads."
            )
        self._show_step(name, "draining")
        request = admin_pb2.DrainEngineRequest(name=name, wait=True, reason=DRAIN_REASON)
        await self._admin.call(self._admin.stub.DrainEngine, request, self._settings.step_timeout)

    async def _reload(self, name: str) -> None:
        self._show_step(name, "reloading")
        request = admin_pb2.UpdateWeightsRequest(
            name=name, source=self._settings.source, weights_version=self.version
        )
        method = self._admin.stub.UpdateWeights
        reply = await self._admin.call(method, request, self._settings.step_timeout)
        _raise_for_outcomes(reply.outcomes)

    async def _check(self, name: str) -> None:
        self._show_step(name, "checking")
        method, request = self._admin.stub.CheckEngines, admin_pb2.CheckEnginesRequest(name=name)
        reply = await self._admin.call(method, request, self._settings.step_timeout)
        _raise_for_outcomes(reply.outcomes)

    async def _resume(self, name: str) -> None:
        request = admin_pb2.ResumeEngineRequest(name=name)
        await self._admin.call(self._admin.stub.ResumeEngine, request)

    async def _recover(self, before: EngineStatus) -> str:
        """After a failure, undo the drain if the weights are unchanged. Describes the result."""
        try:
            now = await self._engine(before.profile.name)
            same = now.profile.weights_version == before.profile.weights_version
            untouched = same and not now.condition.weights_out
            if untouched and _drained_by_rollout(now) and not before.condition.drained:
                await self._resume(before.profile.name)
                return "back in service with its old weights"
        except Failure:
            pass
        return "left drained"

    async def _engines(self) -> Sequence[EngineStatus]:
        return (await self._admin.fleet(self._model)).engines

    async def _engine(self, name: str) -> EngineStatus:
        # Search all models, because new weights may change the engine's model name.
        for engine in (await self._admin.fleet()).engines:
            if engine.profile.name == name:
                return engine
        raise Failure(REASON_ENGINE_LOST, f"{name} has left the fleet")

    def _show_step(self, name: str, step: str) -> None:
        self._progress.update(self._task, description=printable(f"{name}: {step}"))
        if self._progress.disable:
            self._print(f"{name}: {step}")

    def _print(self, line: str) -> None:
        self._progress.console.print(cell(line))


def update_order(engines: Iterable[EngineStatus]) -> list[EngineStatus]:
    """Return the engines in the order in which to update them.

    Engines that are already out of service come first, which minimizes the lost capacity. The rest
    alternate between roles: a prefill and a decode engine pair up only with equal versions, so
    updating all engines of one role first would leave no usable pair.
    """
    out, by_role = [], dict[tuple[str, int], list[EngineStatus]]()
    for engine in engines:
        if engine.condition.drained or engine.condition.weights_out:
            out.append(engine)
        else:
            by_role.setdefault((engine.profile.kv_group, engine.profile.role), []).append(engine)
    rounds = itertools.zip_longest(*sorted(by_role.values(), key=len, reverse=True))
    return out + [engine for batch in rounds for engine in batch if engine is not None]


def _drained_by_rollout(engine: EngineStatus) -> bool:
    return engine.condition.drained and engine.condition.drain_reason == DRAIN_REASON


def _raise_for_outcomes(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.error.code:
            raise Failure.from_status(outcome.error)


def _only_model(engines: Iterable[EngineStatus]) -> str:
    models = sorted({m.name for engine in engines for m in engine.profile.models if not m.parent})
    if len(models) != 1:
        choice = f"name one with --model: {', '.join(models)}" if models else "attach an engine"
        raise UsageError(f"the fleet has {counted(len(models), 'model')}; {choice}")
    return models[0]
