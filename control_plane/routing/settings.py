"""Settings of routing and the queue."""

import math
from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE

_OUTAGE_SECONDS = 30.0

PolicyName = Literal[
    "cache_aware", "least_tokens", "power_of_two", "round_robin", "random", "session", "bucket"
]
MaxHoldTime = Annotated[
    float,
    Meta(ge=0, le=86_400, description="seconds that a request may wait for KV memory; 0: never"),
]


class RoutingSettings(Struct, frozen=True):
    """Routing and the queue."""

    policy: Annotated[PolicyName, Meta(description="how an engine is chosen"), RELOADABLE] = (
        "cache_aware"
    )
    max_waiting_time: Annotated[
        Annotated[float, Meta(ge=-1)] | None,
        Meta(
            description="seconds that a request may wait for an engine; -1: no limit "
            "(default: no limit for a busy engine, and 30 while none is up)"
        ),
        RELOADABLE,
    ] = None
    max_queue: Annotated[
        int,
        Meta(ge=0, description="requests that may wait on one replica; more get 429"),
        RELOADABLE,
    ] = 10_000
    shed_overload: Annotated[
        bool,
        Meta(description="when clients give up, serve the newest first and refuse the excess"),
        RELOADABLE,
    ] = True
    max_index_blocks: Annotated[
        int,
        Meta(
            ge=0,
            description="the size of the prefix index in blocks of 512 bytes, "
            "shared by all engines",
        ),
        RELOADABLE,
    ] = 1_000_000
    max_hold_time: Annotated[MaxHoldTime, RELOADABLE] = 300.0
    local_prefill_tokens: Annotated[
        int,
        Meta(
            ge=0,
            description="a request with fewer uncached tokens goes straight to a decode engine",
        ),
        RELOADABLE,
    ] = 0
    mixed_prefill_tokens: Annotated[
        int,
        Meta(
            ge=0,
            description="a request with fewer uncached tokens prefers a mixed engine to a pair",
        ),
        RELOADABLE,
    ] = 256
    enable_dynamic_bucket: Annotated[
        bool, Meta(description="the same as --policy bucket"), RELOADABLE
    ] = False
    server_group_threshold: Annotated[
        int,
        Meta(ge=1, description="bucket: prompts of this many tokens or more are long"),
        RELOADABLE,
    ] = 32_768
    max_request_tokens: Annotated[
        int,
        Meta(ge=2, description="bucket: where the long range ends; longer prompts still run"),
        RELOADABLE,
    ] = 131_072

    def __post_init__(self) -> None:
        if self.server_group_threshold >= self.max_request_tokens:
            raise ValueError("--server-group-threshold must be below --max-request-tokens")

    @property
    def queue_time_limit(self) -> float:
        """How long a request may wait for an engine that is busy."""
        limit = self.max_waiting_time
        return math.inf if limit is None or limit < 0 else limit

    @property
    def outage_time_limit(self) -> float:
        """How long a request may wait while no engine in service could take it."""
        return _OUTAGE_SECONDS if self.max_waiting_time is None else self.queue_time_limit

    @property
    def policy_in_force(self) -> PolicyName:
        """A policy other than the default wins over --enable-dynamic-bucket."""
        return (
            "bucket" if self.enable_dynamic_bucket and self.policy == "cache_aware" else self.policy
        )
