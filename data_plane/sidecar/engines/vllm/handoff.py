"""vLLM's KV connectors, and the requests that cannot be split between two engines."""

from data_plane.sidecar.engines.vllm.mooncake import Mooncake
from data_plane.sidecar.handoff.nixl import Nixl
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.handoff.support import HandOff
from data_plane.sidecar.parts.fields import is_on
from data_plane.sidecar.upstream.request import UpstreamRequest

# vLLM samples greedily below this temperature.
_GREEDY_BELOW = 1e-5


class VllmHandOff(HandOff):
    connectors = (Nixl, Mooncake, KvConnector)

    def needs_one_engine(self, request: UpstreamRequest) -> bool:
        body = request.body
        if body.get("use_beam_search"):
            return True
        # Only the engine that computes the prompt can return its logprobs.
        echoes_logprobs = body.get("echo") and is_on(body.get("logprobs"), off=(False,))
        if echoes_logprobs or body.get("prompt_logprobs") is not None:
            return True
        # vLLM rejects n > 1 with greedy sampling. Splitting the request would hide that error.
        temperature, samples = body.get("temperature"), body.get("n")
        greedy = isinstance(temperature, int | float) and temperature < _GREEDY_BELOW
        return greedy and type(samples) is int and samples > 1
