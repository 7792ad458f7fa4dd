"""A paid external provider with OpenAI's API. `sidecar/outside.py` has its sidecar.

The names of its models begin with OUTSIDE_PREFIX, so requests reach them only through a route.
"""

from collections.abc import Sequence

from data_plane.contract.names import MAX_NAME_CHARACTERS, OUTSIDE, OUTSIDE_PREFIX
from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.parts.discovery import Discovery
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.upstream.replies import entries_of
from data_plane.sidecar.upstream.request import UpstreamRequest
from tokenplane.v1.profile_pb2 import Model


class OutsideDiscovery(Discovery):
    #: The values of --served-model-name. If there are none, every listed model is served.
    served_names: Sequence[str] = ()

    async def check_health(self) -> None:
        """Do nothing: `refresh` already shows that the service is up and accepts the API key."""

    async def refresh(self) -> None:
        entries = entries_of(await self.upstream.find("/v1/models"), "data")
        listed = {model.name: model for model in map(self.model_of, entries)}
        served = [each.partition("=") for each in self.served_names]
        self.models = []
        for public, _, local in served or [(name, "", "") for name in listed]:
            name, local = OUTSIDE_PREFIX + public.strip(), local.strip() or public.strip()
            limit = self.upstream.settings.context_limit or listed.get(local, Model()).context_limit
            if local and name.isprintable() and len(name) <= MAX_NAME_CHARACTERS:
                self.models.append(Model(name=name, local_name=local, context_limit=limit))


class OutsideRequests(RequestFormat):
    async def adapt(self, request: UpstreamRequest, model: str) -> None:
        request.body.pop("cache_salt", None)  # OpenAI rejects unknown fields.
        await super().adapt(request, model)


SPEC = DialectSpec(OUTSIDE, discovery=OutsideDiscovery, requests=OutsideRequests)
