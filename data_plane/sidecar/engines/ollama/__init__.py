"""Ollama. It has no metrics or tokenizer routes, cannot continue an answer, and cannot move KV."""

from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.engines.ollama.commands import OllamaCommands
from data_plane.sidecar.engines.ollama.discovery import OllamaDiscovery, OllamaLoad
from data_plane.sidecar.engines.ollama.formats import OllamaReplies, OllamaRequests

SPEC = DialectSpec(
    "ollama",
    discovery=OllamaDiscovery,
    load=OllamaLoad,
    commands=OllamaCommands,
    requests=OllamaRequests,
    replies=OllamaReplies,
)
