"""Settings of a simulation."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from control_plane.routing.settings import PolicyName

_Rate = Annotated[float, Meta(ge=1, le=1e12)]
MAX_ENGINES = 1024


class SimulateSettings(Struct, frozen=True):
    """The simulation: its trace, its fleet and what to find out."""

    trace: Annotated[
        str,
        Meta(description="a trace in Mooncake's format (JSON lines)", extra={"positional": True}),
    ] = ""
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
    ] = 0.00015
    cache_tokens: Annotated[
        int, Meta(ge=0, description="the size of each engine's prefix cache, in tokens")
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
