"""llama.cpp's llama-server."""

from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.engines.llamacpp.commands import LlamaCppCommands
from data_plane.sidecar.engines.llamacpp.continuation import LlamaCppContinuation, LlamaCppTokenizer
from data_plane.sidecar.engines.llamacpp.discovery import LlamaCppDiscovery, LlamaCppLoad
from data_plane.sidecar.engines.llamacpp.formats import LlamaCppReplies, LlamaCppRequests
from data_plane.sidecar.engines.llamacpp.handoff import LlamaCppHandOff

SPEC = DialectSpec(
    "llamacpp",
    discovery=LlamaCppDiscovery,
    load=LlamaCppLoad,
    commands=LlamaCppCommands,
    tokenizer=LlamaCppTokenizer,
    requests=LlamaCppRequests,
    replies=LlamaCppReplies,
    continuation=LlamaCppContinuation,
    handoff=LlamaCppHandOff,
)
