"""Settings of a simulation."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from control_plane.routing.settings import MaxHoldTime, PolicyName

_Rate = Annotated[float, Meta(ge=1, le=1e12)]
MAX_ENGINES = 1024
_STEP_TIME_PER_TOKEN = 15e-9


class SimulateSettings(Struct, frozen=True):
    """The simulation: its trace, its fleet and what to find out."""

    trace: Annotated[
        str,
        Meta(
            description="a trace in Mooncake's format, or for --agents one of conversations",
            extra={"positional": True},
        ),
    ] = ""
    agents: Annotated[
        int,
        Meta(ge=0, le=100_000, description="replay conversations with this many agents at once"),
    ] = 0
    conversations: Annotated[
        int, Meta(ge=0, le=1_000_000, description="how many the agents play (default: 4 each)")
    ] = 0
    max_turns: Annotated[int, Meta(ge=1, description="the most turns of a conversation")] = 60
    min_turns: Annotated[int, Meta(ge=1, description="leave out conversations with fewer")] = 5
    max_context_tokens: Annotated[
        int, Meta(ge=1, description="a conversation ends before a turn that is longer")
    ] = 262_144
    max_answer_tokens: Annotated[
        int, Meta(ge=1, description="a conversation's answers are cut to this length")
    ] = 4000
    max_pause: Annotated[
        float, Meta(ge=0, le=86_400, description="a conversation's pauses are cut to these seconds")
    ] = 60.0
    block_tokens: Annotated[
        int, Meta(ge=4, le=65536, description="the tokens that one of the trace's hash_ids covers")
    ] = 512
    speed: Annotated[
        float, Meta(ge=0.001, le=1e9, description="how many times faster than traced requests come")
    ] = 1.0
    policy: Annotated[
        tuple[PolicyName, ...], Meta(min_length=1, description="a policy to simulate")
    ] = ("cache_aware",)
    engines: Annotated[
        Annotated[int, Meta(ge=0, le=MAX_ENGINES)] | None,
        Meta(description="mixed engines: 8, or 0 beside --prefill and --decode"),
    ] = None
    prefill: Annotated[int, Meta(ge=0, le=MAX_ENGINES, description="prefill engines")] = 0
    decode: Annotated[int, Meta(ge=0, le=MAX_ENGINES, description="decode engines")] = 0
    replicas: Annotated[
        int, Meta(ge=1, le=64, description="control planes, which take the requests in turn")
    ] = 1
    max_hold_time: MaxHoldTime = 300.0
    prefill_rate: Annotated[
        tuple[_Rate, ...],
        Meta(min_length=1, description="prompt tokens a second; engines take several in turn"),
    ] = (12_000.0,)
    chunk_tokens: Annotated[int, Meta(ge=16, description="the most prompt tokens in one step")] = (
        8192
    )
    step_time: Annotated[
        float, Meta(ge=0, le=60, description="seconds that a step takes at least")
    ] = 0.02
    step_time_per_request: Annotated[
        float, Meta(ge=0, le=60, description="seconds that each decoding request adds to a step")
    ] = 0.0
    step_time_per_token: Annotated[
        Annotated[float, Meta(ge=0, le=1)] | None,
        Meta(
            description="seconds that each token of those requests adds: 1.5e-8, or 0 beside "
            "--step-time-per-request"
        ),
    ] = None
    cache_tokens: Annotated[
        int,
        Meta(
            ge=0,
            le=10**12,
            description="tokens in each engine's KV memory, for running requests and the cache",
        ),
    ] = 1_024_000
    capacity: Annotated[
        int, Meta(ge=0, le=2**32 - 1, description="requests that an engine runs at once; 0 is any")
    ] = 0
    cache_reports: Annotated[
        Literal["exact", "cached_tokens", "none"],
        Meta(description="what engines tell of their caches; SDK engines are exact"),
    ] = "exact"
    transfer_rate: Annotated[
        _Rate, Meta(description="tokens of KV that a decode engine receives in a second")
    ] = 200_000.0
    goal_first_token: Annotated[
        float, Meta(ge=0, description="find the engines needed for these seconds to a first token")
    ] = 0.0
    goal_per_token: Annotated[
        float, Meta(ge=0, description="find the engines needed for these seconds per later token")
    ] = 0.0
    goal_statistic: Annotated[
        Literal["mean", "p50", "p99"], Meta(description="the statistic that the goals are for")
    ] = "p99"
    best_split: Annotated[
        bool, Meta(description="try each split of the engines into prefill and decode")
    ] = False
    plot: Annotated[
        str, Meta(description="write a plot to this .png, .svg or .pdf file (extra: plot)")
    ] = ""
    seed: Annotated[int, Meta(description="seeds the policies that choose at random")] = 0

    def __post_init__(self) -> None:
        if bool(self.prefill) != bool(self.decode):
            raise ValueError("--prefill and --decode go together")
        if self.engines == 0 and not self.prefill:
            raise ValueError("--engines 0 needs --prefill and --decode")

    def step_seconds(self, requests: int, tokens: int) -> float:
        """The time of a step without prefill, with so many running requests and tokens."""
        per_token = self.step_time_per_token
        if per_token is None:
            per_token = 0 if self.step_time_per_request else _STEP_TIME_PER_TOKEN
        return self.step_time + self.step_time_per_request * requests + per_token * tokens
