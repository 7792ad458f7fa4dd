"""The control plane's limits. Those of routing and the queue are in routing/settings.py."""

from typing import Annotated

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE, check_names


class RouteSettings(Struct, frozen=True):
    """A public name over several models."""

    name: Annotated[str, Meta(description="the name that clients ask for as a model")]
    split: Annotated[
        dict[str, Annotated[float, Meta(ge=0, le=1e9)]] | None,
        Meta(description="models with their weights (default: the model of the route's name)"),
    ] = None
    fallback: Annotated[
        tuple[str, ...], Meta(description="models to try in turn when those are down or too busy")
    ] = ()
    max_wait: Annotated[
        float, Meta(ge=0, description="the seconds of waiting that count as too busy")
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
        Meta(ge=1, description="requests at once, waiting or running; more get 429"),
        RELOADABLE,
    ] = 20_000
    max_choices: Annotated[
        int,
        Meta(ge=1, description="the most choices of one request: n times its prompts"),
        RELOADABLE,
    ] = 1024
    max_retries: Annotated[
        int,
        Meta(ge=1, description="attempts in all, until output has reached the client"),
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
        Meta(description="stream a tool call only once it is whole, so that it survives a break"),
        RELOADABLE,
    ] = True
    max_resumptions: Annotated[
        int,
        Meta(ge=0, description="how many engines may fail an answer that has begun"),
        RELOADABLE,
    ] = 5
    request_timeout_secs: Annotated[
        float, Meta(gt=0, description="seconds that a whole request may take"), RELOADABLE
    ] = 1800.0
    first_token_timeout: Annotated[
        float,
        Meta(gt=0, description="seconds that an engine may take to its first token"),
        RELOADABLE,
    ] = 600.0
    idle_timeout: Annotated[
        float,
        Meta(
            gt=0,
            description="seconds that an engine may be silent in mid-answer; with tools, "
            "whose parsers hold text back, it is at least the first-token limit",
        ),
        RELOADABLE,
    ] = 120.0
    pause_timeout: Annotated[
        float,
        Meta(gt=0, description="seconds that a client may stay behind on its stream"),
        RELOADABLE,
    ] = 120.0
    # Not reloadable, like `splitwise` and `served_model_name`: applied when an engine attaches.
    heartbeat_timeout: Annotated[
        float, Meta(ge=0.1, description="seconds of silence after which an engine counts as dead")
    ] = 10.0
    stall_timeout: Annotated[
        float,
        Meta(
            gt=0,
            description="seconds without a token after which an engine that also fails a check "
            "loses its requests to engines that work; long prompts and slow fleets get longer",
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
        Meta(ge=1, description="faults in a row after which an engine only gets probes"),
        RELOADABLE,
    ] = 5
    store_memory_mb: Annotated[
        int,
        Meta(ge=1, description="MiB of memory for stored responses; the oldest make room"),
        RELOADABLE,
    ] = 256
    store_max_age: Annotated[
        float, Meta(gt=0, description="seconds for which a response stays stored"), RELOADABLE
    ] = 86_400.0
    splitwise: Annotated[
        bool, Meta(description="take only prefill and decode engines, and refuse mixed ones")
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
        Meta(description="a model that may have no engine: requests wait for one, and count"),
        RELOADABLE,
    ] = ()
    route: Annotated[
        tuple[RouteSettings, ...],
        Meta(description="a name that splits over models and falls back; [[route]] in the file"),
        RELOADABLE,
    ] = ()

    def __post_init__(self) -> None:
        check_names("route", (route.name for route in self.route))
        check_names("model", self.expected_model)
        # A model may have a route's name if that route leads to it.
        others = {route.name for route in self.route if route.name not in route.weights}
        for route in self.route:
            for name in others & {*route.weights, *route.fallback} - {route.name}:
                raise ValueError(f"the route {route.name!r} names the route {name!r}; name models")
