"""The control plane's settings. Routing and queue settings are in routing/settings.py."""

from typing import Annotated

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE, check_names


class RouteSettings(Struct, frozen=True):
    """A route: a public model name that splits traffic over models, with fallbacks."""

    name: Annotated[str, Meta(description="the model name that clients request")]
    split: Annotated[
        dict[str, Annotated[float, Meta(ge=0, le=1e9)]] | None,
        Meta(description="models with their weights (default: the model of the route's name)"),
    ] = None
    fallback: Annotated[
        tuple[str, ...],
        Meta(description="models to try in order when the split's are down or too busy"),
    ] = ()
    max_wait: Annotated[
        float, Meta(ge=0, description="seconds of waiting after which a model counts as too busy")
    ] = 5.0

    def __post_init__(self) -> None:
        check_names("model", self.weights)
        check_names("model", self.fallback)
        if not any(self.weights.values()):
            raise ValueError("split needs a model with a weight over 0")

    @property
    def weights(self) -> dict[str, float]:
        return {self.name: 1.0} if self.split is None else self.split


class ControlSettings(Struct, frozen=True):
    """Limits, retries and health."""

    max_concurrency: Annotated[
        int,
        Meta(ge=1, description="maximum concurrent requests, waiting or running; more get 429"),
        RELOADABLE,
    ] = 20_000
    max_choices: Annotated[
        int,
        Meta(ge=1, description="maximum choices per request: n times the number of prompts"),
        RELOADABLE,
    ] = 1024
    max_retries: Annotated[
        int,
        Meta(
            ge=1,
            description="maximum attempts, including the first, before output reaches the client",
        ),
        RELOADABLE,
    ] = 3
    retry_delay: Annotated[
        float,
        Meta(ge=0, description="seconds before the first retry; it doubles, with jitter"),
        RELOADABLE,
    ] = 0.05
    resume: Annotated[
        bool,
        Meta(description="continue an answer on another engine when its engine dies"),
        RELOADABLE,
    ] = True
    hold_tool_calls: Annotated[
        bool,
        Meta(description="buffer each tool call until complete, so it survives an engine failure"),
        RELOADABLE,
    ] = True
    max_resumptions: Annotated[
        int,
        Meta(ge=0, description="maximum times that a partly sent answer is resumed"),
        RELOADABLE,
    ] = 5
    request_timeout_secs: Annotated[
        float, Meta(gt=0, description="timeout for a whole request, in seconds"), RELOADABLE
    ] = 86_400.0
    first_token_timeout: Annotated[
        float,
        Meta(gt=0, description="timeout for an engine's first token, in seconds"),
        RELOADABLE,
    ] = 3600.0
    idle_timeout: Annotated[
        float,
        Meta(
            gt=0,
            description="timeout between an engine's tokens, in seconds; with tools, "
            "whose parsers buffer text, it is at least --first-token-timeout",
        ),
        RELOADABLE,
    ] = 600.0
    pause_timeout: Annotated[
        float,
        Meta(gt=0, description="seconds that a stream may stay paused for a slow client"),
        RELOADABLE,
    ] = 120.0
    # Not reloadable, like `splitwise` and `served_model_name`: applied when an engine attaches.
    heartbeat_timeout: Annotated[
        float,
        Meta(
            ge=0.1, description="seconds without a heartbeat after which an engine counts as dead"
        ),
    ] = 10.0
    stall_timeout: Annotated[
        float,
        Meta(
            gt=0,
            description="seconds without a token after which an engine gets a health check; if it "
            "fails, its requests get a second attempt elsewhere; extended for long prompts and "
            "slow fleets",
        ),
        RELOADABLE,
    ] = 10.0
    poison_time: Annotated[
        float,
        Meta(
            ge=0,
            le=365 * 86_400,
            description="seconds for which a request that crashes engines is refused; 0: never",
        ),
        RELOADABLE,
    ] = 86_400.0
    breaker_failures: Annotated[
        int,
        Meta(ge=1, description="consecutive failures that open an engine's circuit breaker"),
        RELOADABLE,
    ] = 5
    store_memory_mb: Annotated[
        int,
        Meta(ge=1, description="MiB for responses in memory; the oldest are evicted"),
        RELOADABLE,
    ] = 256
    store_max_mb: Annotated[
        int,
        Meta(ge=1, description="MiB for responses in SQLite or Valkey; the oldest are evicted"),
        RELOADABLE,
    ] = 2048
    store_max_age: Annotated[
        float, Meta(gt=0, description="seconds for which a response stays stored"), RELOADABLE
    ] = 86_400.0
    team_files_mb: Annotated[
        int,
        Meta(ge=1, description="MiB that one team's batch files and results may take in the store"),
        RELOADABLE,
    ] = 2048
    splitwise: Annotated[
        bool, Meta(description="accept only prefill and decode engines, and refuse mixed ones")
    ] = False
    default_model: Annotated[
        str,
        Meta(description="the model for requests that name none, or an unknown one"),
        RELOADABLE,
    ] = ""
    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="a model's public name: PUBLIC=LOCAL, or PUBLIC for the first model"),
    ] = ()
    expected_model: Annotated[
        tuple[str, ...],
        Meta(description="a model that may scale to zero: its requests wait, and count as demand"),
        RELOADABLE,
    ] = ()
    route: Annotated[
        tuple[RouteSettings, ...],
        Meta(description="a model name with a traffic split and fallbacks; [[route]] in the file"),
        RELOADABLE,
    ] = ()

    def __post_init__(self) -> None:
        check_names("route", (route.name for route in self.route))
        check_names("model", self.expected_model)
        # Routes cannot be nested. A name that is both a route and a model in that route's own split
        # is allowed, and means the model.
        others = {route.name for route in self.route if route.name not in route.weights}
        for route in self.route:
            for name in others & {*route.weights, *route.fallback} - {route.name}:
                raise ValueError(f"the route {route.name!r} names the route {name!r}; name models")
