"""`tokenplane rollout`: drain, reload, check and resume, one engine at a time.

It keeps no state of its own. An engine's weights version says whether it is done, and the reason of
its drain says whether a rollout left it halfway, so any machine can run the rollout again.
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
    model = config.get(ModelSettings).model or _only_model((await admin.engines()).engines)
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
        self._again = f"To go on, run the rollout again with --weights-version {self.version}"
        self._admin = admin
        self._model = model
        self._settings = settings
        self._progress = progress
        self._task = progress.add_task("")

    async def run(self) -> None:
        await self._check_origins()
        # The fleet is listed again at the end, for engines that joined meanwhile.
        while engines := [e for e in await self._fleet() if e.profile.name not in self.results]:
            names = [engine.profile.name for engine in in_order(engines)]
            self.results |= dict.fromkeys(names, "not reached")
            self._progress.update(self._task, total=len(self.results))
            for name in names:
                self.results[name] = "failed"
                self.results[name] = await self._update(name)
                self._say(f"{name}: {self.results[name]}")
                self._progress.advance(self._task)
        if not self.results:
            raise UsageError(
                f"no engine serves {self._model!r}; tokenplane status lists the models"
            )
        for engine in await self._fleet():
            if engine.profile.weights_version != self.version:
                self.results[engine.profile.name] = "failed"
                raise StartupError(
                    f"{engine.profile.name} has restarted with other weights. {self._again}"
                )

    async def _check_origins(self) -> None:
        """A generated version must not declare engines equal that reload from different places."""
        if self._settings.weights_version or self._settings.source:
            return
        profiles = [engine.profile for engine in await self._fleet()]
        unlabelled = [each for each in profiles if not each.weights_version]
        if len({weights_versions(each).get(self._model) for each in unlabelled}) > 1:
            raise UsageError(
                f"the engines of {self._model!r} report different weights; give --source to load "
                "the same on all, or --weights-version to declare them equal"
            )

    async def _update(self, name: str) -> str:
        before = await self._engine(name)
        current = before.profile.weights_version == self.version
        if current and not _left_halfway(before) and not before.condition.weights_out:
            return "skipped"
        operators = before.condition.drained and not _left_halfway(before)
        step = "drain"
        try:
            if not operators:
                await self._drain(before)
            step = "reload"
            await self._reload(name)
            step = "check"
            await self._check(name)
            # An operator may have drained it meanwhile.
            if not _left_halfway(await self._engine(name)):
                return "updated, left drained"
            step = "resume"
            await self._resume(name)
        except Failure as failure:
            left = await self._settle(before)
            cause = f"{name} failed to {step}: {failure.message.rstrip('.')}"
            raise StartupError(f"{cause}. It is {left}. {self._again}") from None
        except asyncio.CancelledError:
            self._say(f"Interrupted, with {name} drained. {self._again}")
            raise
        return "updated"

    async def _drain(self, engine: EngineStatus) -> None:
        name, roles = engine.profile.name, (engine.profile.role, ROLE_MIXED)
        if not any(
            other.state == "ready" and other.profile.role in roles and other.profile.name != name
            for other in await self._fleet()
        ):
            self._say(f"No engine can stand in for {name}, so requests wait while it reloads.")
        self._begin(name, "draining")
        request = admin_pb2.DrainEngineRequest(name=name, wait=True, reason=DRAIN_REASON)
        await self._admin.call(self._admin.stub.DrainEngine, request, self._settings.step_timeout)

    async def _reload(self, name: str) -> None:
        self._begin(name, "reloading")
        request = admin_pb2.UpdateWeightsRequest(
            name=name, source=self._settings.source, weights_version=self.version
        )
        method = self._admin.stub.UpdateWeights
        _succeed((await self._admin.call(method, request, self._settings.step_timeout)).outcomes)

    async def _check(self, name: str) -> None:
        self._begin(name, "checking")
        method, request = self._admin.stub.CheckEngines, admin_pb2.CheckEnginesRequest(name=name)
        _succeed((await self._admin.call(method, request, self._settings.step_timeout)).outcomes)

    async def _resume(self, name: str) -> None:
        request = admin_pb2.ResumeEngineRequest(name=name)
        await self._admin.call(self._admin.stub.ResumeEngine, request)

    async def _settle(self, before: EngineStatus) -> str:
        """After a failure, put an engine back only if its weights were never touched."""
        try:
            now = await self._engine(before.profile.name)
            same = now.profile.weights_version == before.profile.weights_version
            untouched = same and not now.condition.weights_out
            if untouched and _left_halfway(now) and not before.condition.drained:
                await self._resume(before.profile.name)
                return "back in service with its old weights"
        except Failure:
            pass
        return "left drained"

    async def _fleet(self) -> Sequence[EngineStatus]:
        return (await self._admin.engines(self._model)).engines

    async def _engine(self, name: str) -> EngineStatus:
        # Among all models' engines, since new weights may bring a new model name.
        for engine in (await self._admin.engines()).engines:
            if engine.profile.name == name:
                return engine
        raise Failure(REASON_ENGINE_LOST, f"{name} has left the fleet")

    def _begin(self, name: str, step: str) -> None:
        self._progress.update(self._task, description=printable(f"{name}: {step}"))
        if self._progress.disable:
            self._say(f"{name}: {step}")

    def _say(self, line: str) -> None:
        self._progress.console.print(cell(line))


def in_order(engines: Iterable[EngineStatus]) -> list[EngineStatus]:
    """Those out of service first, so that no more are out than must be. Then roles take turns.

    Partners need equal versions, so all of one role first would leave no pair.
    """
    out, by_role = [], dict[tuple[str, int], list[EngineStatus]]()
    for engine in engines:
        if engine.condition.drained or engine.condition.weights_out:
            out.append(engine)
        else:
            by_role.setdefault((engine.profile.kv_group, engine.profile.role), []).append(engine)
    turns = itertools.zip_longest(*sorted(by_role.values(), key=len, reverse=True))
    return out + [engine for turn in turns for engine in turn if engine is not None]


def _left_halfway(engine: EngineStatus) -> bool:
    return engine.condition.drained and engine.condition.drain_reason == DRAIN_REASON


def _succeed(outcomes: Sequence[Outcome]) -> None:
    for outcome in outcomes:
        if outcome.error.code:
            raise Failure.from_status(outcome.error)


def _only_model(engines: Iterable[EngineStatus]) -> str:
    models = sorted({m.name for engine in engines for m in engine.profile.models if not m.parent})
    if len(models) != 1:
        choice = f"name one with --model: {', '.join(models)}" if models else "attach an engine"
        raise UsageError(f"the fleet has {counted(len(models), 'model')}; {choice}")
    return models[0]
