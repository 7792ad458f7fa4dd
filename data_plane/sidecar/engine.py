"""The sidecar as the SDK sees it: an engine like any other."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from aiohttp.abc import AbstractResolver

from data_plane.codec.jsontext import Object
from data_plane.codec.relay import RELAY_PATHS
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine, Report
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.address import Address
from data_plane.sidecar.call import PATH_OF
from data_plane.sidecar.dialects.discovery import discover
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.generation import Generation, tickets_of
from data_plane.sidecar.handoffs.choice import choose_hand_off
from data_plane.sidecar.handoffs.shared import HandOff
from data_plane.sidecar.monitor import Monitor
from data_plane.sidecar.registration import Registration
from data_plane.sidecar.relay import relay
from data_plane.sidecar.replies import parse, raise_if_error
from data_plane.sidecar.settings import SidecarSettings
from data_plane.sidecar.upstream import Unreachable, Upstream
from data_plane.transport.failure import Failure, StartupError
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.profile_pb2 import Abilities, Profile

log = logging.getLogger("tokenplane.sidecar")

_WAIT_SECONDS = 0.25


class Sidecar(Engine):
    external_weights = True

    def __init__(
        self,
        url: str,
        settings: SidecarSettings,
        link: LinkSettings,
        registration: Registration | None = None,
        resolver: AbstractResolver | None = None,
    ) -> None:
        #: Told why the engine cannot work, each time that it goes out.
        self.on_trouble: Callable[[Failure], None] = lambda failure: None
        self._upstream = Upstream(Address.parse(url), settings, resolver)
        self._role = link.role
        self._registration = registration
        self._monitor = Monitor(self._upstream, self._probe, self._health_changed)
        self._dialect = Dialect(self._upstream)
        self._hand_off = HandOff(self._dialect)
        self._profile: Profile | None = None
        self._has_metrics = True
        self._was_away = False
        self._report: Report

    async def describe(self) -> Profile:
        """Wait until the engine has loaded."""
        said = ""
        while self._profile is None:
            try:
                await self.meet()
            except Failure as failure:
                if failure.http is not None and failure.http.status in (401, 403):
                    raise StartupError(
                        f"the engine at {self._upstream.address} refuses the sidecar's key: "
                        "set --upstream-api-key or OPENAI_API_KEY"
                    ) from None
                if said != (said := failure.message):
                    log.info("waiting for %s: %r", self._upstream.address, said)
                await asyncio.sleep(min(self._upstream.settings.probe_interval, _WAIT_SECONDS))
        return self._profile

    async def meet(self) -> None:
        """Find out what the engine is. Raises Failure unless it can work now."""
        dialect = (await discover(self._upstream))(self._upstream)
        await dialect.check_health()
        await dialect.refresh()
        _require_models(dialect)
        split = self._role in ("prefill", "decode")
        self._hand_off = choose_hand_off(dialect, self._registration) if split else HandOff(dialect)
        self._dialect, self._has_metrics, self._was_away = dialect, True, False
        self._profile = self._current_profile()

    async def watch(self, report: Report) -> None:
        self._report = report
        await self._monitor.run()

    async def generate(self, attempt: Attempt) -> None:
        if attempt.request.HasField("relay"):
            await relay(self._upstream, attempt, self._report.holds)
        else:
            await Generation(self._dialect, self._hand_off, attempt).run()

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        return await self._hand_off.release(list(tickets_of(ticket).values()), picked_up)

    async def check(self) -> None:
        """Not every model takes every kind of request, so the first to be answered counts."""
        if not self._hand_off.works_alone:
            await self._dialect.check_split()
            return
        model = min(self._dialect.models, key=lambda each: each.cold).name
        bodies: dict[str, Object] = {
            "completion": {"prompt": "Hello", "max_tokens": 1},
            "chat": {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1},
            "embedding": {"input": "Hello"},
        }
        refusals = []
        for kind, body in bodies.items():
            try:
                data = await self._upstream.post(PATH_OF[kind], {"model": model} | body)
            except Failure as failure:
                if failure.reason not in (error.REASON_UNSUPPORTED, error.REASON_INVALID_REQUEST):
                    raise
                refusals.append(failure)
            else:
                raise_if_error(parse(data), data)
                return
        raise Failure(error.REASON_ENGINE_FAILED, refusals[0].message)

    async def clear_cache(self) -> None:
        await self._dialect.clear_cache()

    async def clear_weights(self) -> None:
        await self._dialect.clear_weights()

    async def update_weights(self, source: str) -> None:
        await self._dialect.update_weights(source)
        await self._monitor.look()  # Some engines count as unwell while their weights are out.

    async def configure_shards(self, shards: Shards) -> None:
        await self._dialect.configure_shards(shards)

    async def close(self) -> None:
        await self._upstream.close()

    async def _probe(self) -> None:
        before = self._profile
        if self._was_away:  # Another engine may listen there now.
            try:
                await self.meet()
            except StartupError as problem:
                raise Failure(error.REASON_ENGINE_FAILED, str(problem)) from None
        else:
            await self._dialect.check_health()
            with contextlib.suppress(Failure):  # A healthy engine keeps the models that it had.
                await self._dialect.refresh()
            _require_models(self._dialect)
            self._profile = self._current_profile()
        if self._profile and self._profile != before:
            self._report.profile(self._profile)
        await self._report_load()

    async def _report_load(self) -> None:
        try:
            if self._has_metrics and (load := await self._dialect.load()):
                self._report.load(load)
        except Failure as failure:
            self._has_metrics = failure.reason != error.REASON_UNSUPPORTED

    def _health_changed(self, trouble: Failure | None) -> None:
        self._was_away |= isinstance(trouble, Unreachable)
        self._report.health(trouble.message if trouble else "")
        if trouble:
            self.on_trouble(trouble)

    def _current_profile(self) -> Profile:
        dialect, hand_off = self._dialect, self._hand_off
        split = self._role in ("prefill", "decode")
        can_tokenize = hand_off.works_alone or not dialect.tokenizes_by_generating
        return Profile(
            name=self._upstream.address.engine_name,
            kind=dialect.name,
            models=dialect.models,
            capacity=dialect.capacity,
            transfers=hand_off.transfers(self._role == "prefill") if split else (),
            abilities=Abilities(
                resumes=dialect.resumes and can_tokenize,
                embeds=True,
                relay_paths=RELAY_PATHS,
                silent_when_plain=True,
                works_alone=hand_off.works_alone,
            ),
        )


def _require_models(dialect: Dialect) -> None:
    if not dialect.models:
        raise Failure(error.REASON_UNAVAILABLE, "the engine lists no model")
