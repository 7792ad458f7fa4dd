"""Settings of a simulation."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from control_plane.routing.settings import MaxHoldTime, PolicyName

_Rate = Annotated[float, Meta(ge=1, le=1e12)]
MAX_ENGINES = 1024
_STEP_TIME_PER_TOKEN = 15e-9


class SimulateSettings(Struct, frozen=True):
    """The trace to replay, the simulated fleet, and the latency goals."""

    trace: Annotated[
        str,
        Meta(
            description="a request trace in Mooncake's format; with --agents, a conversation trace",
            extra={"positional": True},
        ),
    ] = ""
    agents: Annotated[
        int,
        Meta(ge=0, le=100_000, description="replay conversations with this many agents at once"),
    ] = 0
    conversations: Annotated[
        int, Meta(ge=0, le=1_000_000, description="conversations to replay (default: 4 per agent)")
    ] = 0
    max_turns: Annotated[
        int, Meta(ge=1, description="truncate conversations to this many turns")
    ] = 60
    min_turns: Annotated[int, Meta(ge=1, description="skip conversations with fewer turns")] = 5
    max_context_tokens: Annotated[
        int,
        Meta(ge=1, description="end a conversation before a turn that exceeds this many tokens"),
    ] = 262_144
    max_answer_tokens: Annotated[
        int, Meta(ge=1, description="truncate a conversation's answers to this many tokens")
    ] = 4000
    max_pause: Annotated[
        float, Meta(ge=0, le=86_400, description="maximum seconds of think time between turns")
    ] = 60.0
    block_tokens: Annotated[
        int, Meta(ge=4, le=65536, description="tokens per entry of the trace's hash_ids")
    ] = 512
    speed: Annotated[
        float, Meta(ge=0.001, le=1e9, description="speed-up factor for the trace's arrival times")
    ] = 1.0
    policy: Annotated[
        tuple[PolicyName, ...], Meta(min_length=1, description="a policy to simulate")
    ] = ("cache_aware",)
    engines: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ENGINES)] | None,
        Meta(description="mixed engines (default: 8, or 0 with --prefill and --decode)"),
    ] = None
    prefill: Annotated[int, Meta(ge=0, le=MAX_ENGINES, description="prefill engines")] = 0
    decode: Annotated[int, Meta(ge=0, le=MAX_ENGINES, description="decode engines")] = 0
    replicas: Annotated[
        int, Meta(ge=1, le=64, description="control plane replicas, used round robin")
    ] = 1
    max_hold_time: MaxHoldTime = 300.0
    prefill_rate: Annotated[
        tuple[_Rate, ...],
        Meta(
            min_length=1,
            description="prefill tokens per second; several values are cycled over engines",
        ),
    ] = (12_000.0,)
    chunk_tokens: Annotated[int, Meta(ge=16, description="maximum prefill tokens per step")] = 8192
    step_time: Annotated[
        float, Meta(ge=0, le=60, description="base duration of a step, in seconds")
    ] = 0.02
    step_time_per_request: Annotated[
        float, Meta(ge=0, le=60, description="seconds that each decoding request adds to a step")
    ] = 0.0
    step_time_per_token: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(
            description="seconds that each context token of a decoding request adds to a step "
            "(default: 1.5e-8, or 0 with --step-time-per-request)"
        ),
    ] = None
    cache_tokens: Annotated[
        int,
        Meta(
            ge=0,
            le=10**12,
            description="each engine's KV cache capacity in tokens, including running requests",
        ),
    ] = 1_024_000
    tier_tokens: Annotated[
        int,
        Meta(ge=0, le=10**12, description="tokens in each engine's CPU tier of the KV cache"),
    ] = 0
    tier_rate: Annotated[
        _Rate, Meta(description="tokens of KV that an engine loads from its tier in a second")
    ] = 200_000.0
    announce_tier: Annotated[
        bool, Meta(description="engines report their tier's size and, if exact, its contents")
    ] = True
    capacity: Annotated[
        int, Meta(ge=0, le=2**32 - 1, description="concurrent requests per engine; 0 is unlimited")
    ] = 0
    cache_reports: Annotated[
        Literal["exact", "cached_tokens", "none"],
        Meta(description="how engines report their prefix caches; SDK engines are exact"),
    ] = "exact"
    transfer_rate: Annotated[
        _Rate, Meta(description="KV transfer rate into a decode engine, in tokens per second")
    ] = 200_000.0
    goal_first_token: Annotated[
        float,
        Meta(ge=0, description="find the fleet size for this time to first token, in seconds"),
    ] = 0.0
    goal_per_token: Annotated[
        float,
        Meta(ge=0, description="find the fleet size for this inter-token latency, in seconds"),
    ] = 0.0
    goal_statistic: Annotated[
        Literal["mean", "p50", "p99"], Meta(description="the statistic that must meet the goals")
    ] = "p99"
    best_split: Annotated[
        bool, Meta(description="try each split of the engines into prefill and decode")
    ] = False
    plot: Annotated[
        str, Meta(description="write a plot to this .png, .svg or .pdf file (extra: plot)")
    ] = ""
    seed: Annotated[int, Meta(description="seed for the randomized policies")] = 0

    def __post_init__(self) -> None:
        if bool(self.prefill) != bool(self.decode):
            raise ValueError("--prefill and --decode go together; give both or neither")
        if 0 < self.tier_tokens <= self.cache_tokens or (
            self.tier_tokens and not self.cache_tokens
        ):
            raise ValueError("--tier-tokens must be above --cache-tokens, and that above 0")
        if self.engines == 0 and not self.prefill:
            raise ValueError("--engines 0 needs --prefill and --decode")

    def step_seconds(self, requests: int, tokens: int) -> float:
        """The duration of a decode-only step for `requests` with `tokens` of context in all."""
        per_token = self.step_time_per_token
        if per_token is None:
            per_token = 0 if self.step_time_per_request else _STEP_TIME_PER_TOKEN
        return self.step_time + self.step_time_per_request * requests + per_token * tokens
