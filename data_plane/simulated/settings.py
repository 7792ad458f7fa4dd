"""Settings of the simulated engine."""

from typing import Annotated

from msgspec import Meta, Struct


class SimulatedSettings(Struct, frozen=True):
    """The simulated engine: its speed and capacity."""

    model: Annotated[str, Meta(min_length=1, description="the model's name")] = "simulated"
    step_time: Annotated[
        float, Meta(ge=0, description="minimum duration of a simulated step, in seconds")
    ] = 0.02
    step_time_per_request: Annotated[
        float, Meta(ge=0, description="seconds that each decoding request adds to a step")
    ] = 0.0
    prefill_rate: Annotated[
        float, Meta(ge=0, description="simulated prefill tokens per second; 0 is instantaneous")
    ] = 12_000.0
    chunk_tokens: Annotated[
        int, Meta(ge=1, description="maximum prompt tokens in one simulated step")
    ] = 8192
    cache_tokens: Annotated[
        int, Meta(ge=0, description="the size of the simulated prefix cache, in tokens")
    ] = 1_024_000
    context_limit: Annotated[
        int, Meta(ge=0, le=2**32 - 1, description="the simulated context, in tokens; 0 is no limit")
    ] = 0
    answer_tokens: Annotated[
        int, Meta(ge=1, description="the length of a simulated answer without max_tokens")
    ] = 16
