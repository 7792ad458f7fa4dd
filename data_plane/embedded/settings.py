"""Settings of the embedded engine."""

import os
from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_DEFAULT_THREADS = 8


class EmbeddedSettings(Struct, frozen=True):
    """The embedded engine: its model and resource limits."""

    model: Annotated[
        str, Meta(min_length=1, description="a Llama-family model: a hub name or a folder")
    ] = DEFAULT_MODEL
    threads: Annotated[
        int,
        Meta(ge=0, le=1024, description="model threads (default: one per core, up to 8)"),
    ] = 0
    max_model_len: Annotated[
        int, Meta(ge=0, description="context length in tokens (default: the model's, if it fits)")
    ] = 0
    kv_memory_mb: Annotated[
        int, Meta(ge=1, description="KV memory in MiB, for requests, transfers and prefix cache")
    ] = 1024
    prefill_chunk: Annotated[
        int, Meta(ge=1, description="maximum prompt tokens computed between two decode steps")
    ] = 64
    kv_address: Annotated[
        str,
        Meta(
            description="where a prefill engine serves KV: HOST:PORT or unix:PATH "
            "(default: a private unix socket)"
        ),
    ] = ""

    def thread_count(self, engines: int = 1) -> int:
        """Return the threads per engine when `engines` engines share this host's cores."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.threads or max(1, min((cores or 1) // engines, _MAX_DEFAULT_THREADS))
