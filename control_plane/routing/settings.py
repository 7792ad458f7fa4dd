"""Settings of routing and the queue."""

from typing import Annotated

from msgspec import Meta, Struct


class RoutingSettings(Struct, frozen=True):
    """Routing and the queue."""

    policy: Annotated[str, Meta(description="how an engine is chosen")] = "least_tokens"
    max_waiting_time: Annotated[
        float,
        Meta(ge=-1, description="seconds that a request may wait for an engine; -1: no limit"),
    ] = 30.0
    max_queue: Annotated[int, Meta(ge=0, description="requests that may wait; more get 429")] = (
        10_000
    )
    local_prefill_tokens: Annotated[
        int,
        Meta(ge=0, description="below this many uncached tokens a decode engine needs no prefill"),
    ] = 0
