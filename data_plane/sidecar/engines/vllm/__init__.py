"""vLLM, with either its Python or its Rust frontend."""

from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.engines.vllm.commands import VllmCommands
from data_plane.sidecar.engines.vllm.continuation import VllmContinuation, VllmTokenizer
from data_plane.sidecar.engines.vllm.discovery import VllmDiscovery, VllmLoad
from data_plane.sidecar.engines.vllm.formats import VllmReplies, VllmRequests
from data_plane.sidecar.engines.vllm.handoff import VllmHandOff

SPEC = DialectSpec(
    "vllm",
    discovery=VllmDiscovery,
    load=VllmLoad,
    commands=VllmCommands,
    tokenizer=VllmTokenizer,
    requests=VllmRequests,
    replies=VllmReplies,
    continuation=VllmContinuation,
    handoff=VllmHandOff,
)
