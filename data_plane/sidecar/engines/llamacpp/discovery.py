"""llama-server's models and load.

In its router mode, the server loads models on demand, each with its own slots and metrics.
"""

from itertools import pairwise
from urllib.parse import quote

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import Discovery, identity_of
from data_plane.sidecar.parts.gauges import Gauges, total_of
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.replies import entries_of, parse
from data_plane.sidecar.upstream.usage import uint32_or_zero
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST, REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load, Model

_GAUGES = Gauges("llamacpp:requests_processing", "llamacpp:requests_deferred")
_WEIGHTS_FLAGS = (
    *("-m", "--model", "-mu", "--model-url", "-hf", "--hf-repo", "-hff", "--hf-file"),
    *("--lora", "--lora-scaled"),
)


class LlamaCppDiscovery(Discovery):
    owner = "llamacpp"

    def __init__(self, upstream: Upstream, dialect: str) -> None:
        super().__init__(upstream, dialect)
        self.is_router_mode = False
        #: The reply of /props for each loaded model.
        self.props: dict[str, Object] = {}
        #: The adapters that the server applies to every request. None until they have been read.
        self._adapters: str | None = None

    def model_of(self, entry: Object) -> Model:
        model = super().model_of(entry)
        model.hidden_aliases.extend(set(map(str, entry.get("aliases") or ())) - {model.name})
        model.hidden_aliases.sort()
        status = entry.get("status")
        self.is_router_mode = type(status) is dict
        model.cold = type(status) is dict and status.get("value") != "loaded"
        if type(status) is dict:
            # Unlike /props, the command line is available before the model is loaded.
            args = pairwise(status.get("args") or ())
            files = [value for flag, value in args if flag in _WEIGHTS_FLAGS]
            model.weights_identity = identity_of(*files or [entry.get("path")])
        elif size := (entry.get("meta") or {}).get("size"):
            model.weights_identity = f"({size} bytes)"
        return model

    async def read_details(self, models: list[Model]) -> None:
        loaded = {}
        for model in models:
            if props := {} if model.cold else await self._props_of(model.name):
                loaded[model.name] = props
            model.cold |= bool(props.get("is_sleeping"))
            if not self.is_router_mode:
                if self._adapters is None and not model.cold:
                    self._adapters = await self._applied_adapters()
                model.weights_identity = identity_of(
                    props.get("model_path"), model.weights_identity, self._adapters
                )
            # The context length is reported only while the model is loaded, so keep the last one.
            limit = (props.get("default_generation_settings") or {}).get("n_ctx")
            model.context_limit = uint32_or_zero(limit) or self.context_limit(model.name)
        self.props = loaded
        self.capacity = sum(uint32_or_zero(props.get("total_slots")) for props in loaded.values())
        # This is too high with --kv-unified, where all slots share one context. /props omits that.
        slot_tokens = 0 if self.is_router_mode or not models else models[0].context_limit
        self.kv_memory_tokens = uint32_or_zero(self.capacity * slot_tokens)

    async def stores_responses(self, model: str) -> bool:
        return False

    def route(self, path: str, model: str) -> str:
        """The path of a per-model route, in a form that does not load the model."""
        if not self.is_router_mode:
            return path
        return f"{path}?model={quote(model, safe='')}&autoload=false"

    async def _applied_adapters(self) -> str:
        """Call this only once: the route queues a server task, which keeps the server awake."""
        try:
            listed = parse(b'{"adapters":%b}' % await self.upstream.get("/lora-adapters"))
        except Failure as failure:
            if failure.reason != REASON_UNSUPPORTED:
                raise
            return ""
        applied = [each for each in entries_of(listed, "adapters") if each.get("scale")]
        return identity_of(*(f"{each.get('path')}:{each['scale']}" for each in applied))

    async def _props_of(self, model: str) -> Object:
        try:
            return await self.upstream.find(self.route("/props", model))
        except Failure as failure:
            if self.is_router_mode and failure.reason == REASON_INVALID_REQUEST:
                return {}  # The model has been unloaded since it was listed.
            raise


class LlamaCppLoad(LoadReader):
    discovery: LlamaCppDiscovery
    gauges = _GAUGES

    async def read(self) -> Load | None:
        discovery = self.discovery
        # /metrics queues a server task, which would wake a sleeping model.
        awake = [name for name, props in discovery.props.items() if not props.get("is_sleeping")]
        if not awake:
            return Load(running=0, waiting=0)
        if not discovery.is_router_mode:
            return await super().read()
        metrics = [await self.upstream.get(discovery.route("/metrics", name)) for name in awake]
        load = total_of([_GAUGES.read(text.decode(errors="replace")) for text in metrics])
        load.ClearField("ranks")
        return load
