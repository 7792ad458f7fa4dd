"""Finding out which engine listens at an address."""

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.fastdeploy import FastDeploy
from data_plane.sidecar.dialects.llamacpp import LlamaCpp
from data_plane.sidecar.dialects.ollama import Ollama
from data_plane.sidecar.dialects.openai import Dialect, entries_of
from data_plane.sidecar.dialects.sglang import Sglang
from data_plane.sidecar.dialects.vllm import Vllm
from data_plane.sidecar.upstream.client import Upstream
from tokenplane.v1.error_pb2 import REASON_ENGINE_LOST, REASON_TIMEOUT

DIALECTS = (Vllm, Sglang, FastDeploy, LlamaCpp, Ollama, Dialect)


async def discover(upstream: Upstream) -> type[Dialect]:
    """Raises Failure while the engine cannot say."""
    if name := upstream.settings.dialect:
        return next(dialect for dialect in DIALECTS if dialect.name == name)
    entries = entries_of(await upstream.find("/v1/models"), "data")
    # vLLM's Rust frontend signs as "vllm-frontend-rs".
    owners = {str(entry.get("owned_by")).lower().partition("-frontend")[0] for entry in entries}
    for dialect in DIALECTS:
        if dialect.owner and dialect.owner in owners:
            return dialect
    # Ollama names each model's publisher as its owner.
    if "version" in await _try(upstream, "/api/version") and "models" in await _try(
        upstream, "/api/ps"
    ):
        return Ollama
    return Dialect


async def _try(upstream: Upstream, path: str) -> Object:
    """A server of another kind may answer anything here."""
    try:
        return await upstream.find(path)
    except Failure as failure:
        if failure.reason in (REASON_ENGINE_LOST, REASON_TIMEOUT):
            raise
        return {}
