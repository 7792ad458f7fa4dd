"""Discovery: an engine's health, models and limits, as read from its HTTP routes."""

import re
from typing import ClassVar, Protocol

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.parts.stale_cache import StaleCache
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.replies import entries_of
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.error_pb2 import (
    REASON_ENGINE_FAILED,
    REASON_INVALID_REQUEST,
    REASON_UNSUPPORTED,
)
from tokenplane.v1.profile_pb2 import Model

#: The model name of an engine that lists no models. Its requests keep the client's model name.
UNNAMED_MODEL = "default"
_CONTEXT_KEYS = ("max_model_len", "context_length", "max_context_length", "context_window")
_UNKNOWN_RESPONSE = "resp_tokenplane_probe"
_RESPONSE_NOT_FOUND = re.compile(rf"{_UNKNOWN_RESPONSE}|response(?!s).{{0,40}}not found", re.I)


class Registration(Protocol):
    """The state reported by an engine that registers itself with the router."""

    @property
    def weights_version(self) -> str: ...

    @property
    def is_paused(self) -> bool | None: ...


class Discovery:
    """Holds everything known about one running engine. The other parts read it from here."""

    #: The engine's `owned_by` value in /v1/models, in lower case, if that identifies it.
    owner: ClassVar[str] = ""
    #: Whether the server might stop answering every route while it computes.
    may_block: ClassVar[bool] = False

    def __init__(self, upstream: Upstream, dialect: str) -> None:
        self.upstream = upstream
        self.dialect = dialect
        self.models: list[Model] = []
        self.stale_cache = StaleCache()
        # Each of the following is 0 or empty if the engine does not report it.
        #: The maximum number of concurrent requests.
        self.capacity = 0
        #: The port of a prefill engine's KV bootstrap server.
        self.bootstrap_port = 0
        #: The number of data-parallel ranks.
        self.ranks = 0
        #: The size of each rank's KV cache in tokens, on the accelerator and in CPU memory.
        self.kv_memory_tokens = self.kv_offload_tokens = 0
        #: A value that changes when the engine restarts.
        self.instance = ""

    @classmethod
    async def detect(cls, upstream: Upstream) -> bool:
        """Whether the server is this kind of engine. Called only if no `owner` matched."""
        return False

    async def check_health(self) -> None:
        """Raise Failure unless the engine can serve requests."""
        await self.upstream.get("/health")

    async def check_without_partner(self) -> None:
        """The most thorough check of a prefill or decode engine that cannot generate alone."""
        await self.check_health()

    async def refresh(self) -> None:
        """Read the engine's models and limits."""
        listed = await self.upstream.find("/v1/models")
        entries = entries_of(listed, "data") if listed else [{"id": UNNAMED_MODEL}]
        try:
            models = {model.name: model for model in map(self.model_of, entries) if model.name}
            await self.read_details(list(models.values()))
        except (AttributeError, TypeError) as problem:
            message = f"the engine does not describe itself as {self.dialect} does: {problem}"
            raise Failure(REASON_ENGINE_FAILED, message) from None
        by_name = {model.name: model for model in models.values()}
        for model in models.values():
            if parent := by_name.get(model.parent):  # A LoRA adapter has its parent's limit.
                model.context_limit = parent.context_limit or model.context_limit
            model.context_limit = self.upstream.settings.context_limit or model.context_limit
        self.models = list(models.values())

    def model_of(self, entry: Object) -> Model:
        """Convert one entry of /v1/models."""
        limit = next(filter(None, (uint32_or_zero(entry.get(key)) for key in _CONTEXT_KEYS)), 0)
        name, parent = str(entry.get("id") or ""), str(entry.get("parent") or "")
        identity = identity_of(entry.get("root"), entry.get("revision"), entry.get("digest"))
        return Model(name=name, context_limit=limit, parent=parent, weights_identity=identity)

    async def read_details(self, models: list[Model]) -> None:
        """Fill in what /v1/models omits, both in `models` and in this object's attributes."""

    def context_limit(self, model: str) -> int:
        """The context length of the model with this local name, or 0 if it is unknown."""
        return next((each.context_limit for each in self.models if local_name(each) == model), 0)

    async def kv_event_sources(self) -> list[Source]:
        """The sockets on which each rank publishes its KV cache events, if it does."""
        return []

    async def stores_responses(self, model: str) -> bool:
        """Whether the engine stores responses for `previous_response_id`. Raises Failure."""
        return await self._probe_response_store({"model": model})

    async def _probe_response_store(self, body: Object) -> bool:
        """Refer to a nonexistent response. Only an engine with a store reports it as not found."""
        probe = {"input": "Hi", "max_output_tokens": 16, "previous_response_id": _UNKNOWN_RESPONSE}
        try:
            await self.upstream.post("/v1/responses", probe | body)
        except Failure as failure:
            if failure.reason not in (REASON_UNSUPPORTED, REASON_INVALID_REQUEST):
                raise
            return bool(_RESPONSE_NOT_FOUND.search(failure.message))
        return False


class Part:
    """The base of every part other than `Discovery`."""

    def __init__(self, discovery: Discovery) -> None:
        self.discovery = discovery
        self.upstream = discovery.upstream


def local_name(model: Model) -> str:
    """The engine's own name for a model, which may differ from its public name."""
    return model.local_name or model.name


def identity_of(*parts: object) -> str:
    """Join what an engine reports about its weights, such as a path and a revision."""
    return " ".join(str(part).rstrip("/") for part in parts if part)
