"""The sidecar of an outside service, where every token costs money.

It is never asked to generate but for a client. Its models' names begin with OUTSIDE_PREFIX, so that
only a route leads to them.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from data_plane.contract.failure import Failure, StartupError
from data_plane.contract.names import LONGEST_NAME, OUTSIDE, OUTSIDE_PREFIX
from data_plane.runtime.budget import Budget
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.dialects.openai import Dialect, entries_of
from data_plane.sidecar.engine import Sidecar
from data_plane.sidecar.http.connector import Resolver, resolve
from data_plane.sidecar.settings import SidecarSettings
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import Model, Profile

_PROBE_SECONDS, _RECOVERY_SECONDS = 60.0, 5.0


class Outside(Dialect):
    name = OUTSIDE
    #: Those of --served-model-name. Without any, it serves all that it lists.
    specs: Sequence[str] = ()

    async def check_health(self) -> None:
        """`refresh` shows that it is there, and that it takes the key."""

    async def refresh(self) -> None:
        entries = entries_of(await self.upstream.find("/v1/models"), "data")
        listed = {model.name: model for model in map(self.model_of, entries)}
        self.models = []
        for public, _, own in [spec.partition("=") for spec in self.specs] or [
            (x, "", "") for x in listed
        ]:
            name, own = OUTSIDE_PREFIX + public.strip(), own.strip() or public.strip()
            limit = self.upstream.settings.context_limit or listed.get(own, Model()).context_limit
            if own and name.isprintable() and len(name) <= LONGEST_NAME:
                self.models.append(Model(name=name, local_name=own, context_limit=limit))

    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        request.body.pop("cache_salt", None)  # OpenAI refuses a field that it does not know.
        await super().adapt(request, model)


class OutsideSidecar(Sidecar):
    def __init__(
        self,
        url: str,
        settings: SidecarSettings,
        link: LinkSettings,
        *,
        resolver: Resolver = resolve,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(url, _seldom(settings), link, None, resolver, budget)
        self._dialect = self._outside = Outside(self._upstream)
        self._outside.specs, self._stores_responses = link.served_model_name, False
        self._monitor.recovery_seconds = _RECOVERY_SECONDS

    def configure(self, settings: SidecarSettings, link: LinkSettings) -> None:
        super().configure(_seldom(settings), link)
        self._outside.specs = link.served_model_name

    async def describe(self) -> Profile:
        """One that is down joins without a model, and is not asked four times a second."""
        try:
            await self._probe()
        except (Failure, StartupError) as problem:
            self._monitor.declare(Failure(REASON_ENGINE_FAILED, str(problem)))
        return self._current_profile()

    async def meet(self) -> None:
        await self._dialect.refresh()
        self._was_away = False
        self._report_profile()

    async def generate(self, attempt: Attempt) -> None:
        if attempt.request.HasField("relay"):
            attempt.request.relay.ClearField("cache_salt")
        await super().generate(attempt)

    async def check(self) -> None:
        await self._probe()


def _seldom(settings: SidecarSettings) -> SidecarSettings:
    return replace(settings, probe_interval=max(settings.probe_interval, _PROBE_SECONDS))
