"""Settings of the HTTP facade."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

_PORTS = ("port", "metrics_port", "controller_port")


class FacadeSettings(Struct, frozen=True):
    """The HTTP facade."""

    host: Annotated[
        str, Meta(description="the address to listen on; beyond loopback, secrets are required")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="the HTTP port")] = 8000
    metrics_port: Annotated[
        int,
        Meta(ge=-1, le=65535, description="a port for /metrics and /config-info; -1 is --port"),
    ] = -1
    controller_port: Annotated[
        int, Meta(ge=-1, le=65535, description="a port for /controller/*; -1 is --port")
    ] = -1
    allow_register: Annotated[
        tuple[str, ...],
        Meta(description="a network (CIDR) whose engines may attach with POST /register"),
    ] = ()
    allow_origin: Annotated[
        tuple[str, ...],
        Meta(description="a site whose pages may call the API, as https://HOST[:PORT], or *"),
    ] = ()
    forward_header: Annotated[
        tuple[str, ...],
        Meta(
            description="a request header to forward to the engine; give it to both the facade "
            "and the control plane"
        ),
    ] = ()
    agent_apis: Annotated[
        Literal["auto", "translate", "relay"],
        Meta(
            description="how Responses and Messages reach engines: translated to chat, relayed, "
            "or with auto, translated where possible"
        ),
    ] = "auto"
    header_timeout: Annotated[
        float, Meta(gt=0, description="seconds that a client gets to send its request's headers")
    ] = 30.0
    body_timeout: Annotated[
        float, Meta(gt=0, description="seconds that a client gets to send its request's body")
    ] = 120.0
    send_timeout: Annotated[
        float, Meta(gt=0, description="seconds before a client that stops reading is dropped")
    ] = 600.0
    timeout_keep_alive: Annotated[
        float,
        Meta(
            gt=0,
            description="seconds that an idle client connection stays open; keep it above a load "
            "balancer's idle timeout",
        ),
    ] = 620.0
    sse_comment_interval: Annotated[
        float, Meta(gt=0, description="idle seconds before a stream gets an SSE comment")
    ] = 15.0

    def listeners(self) -> dict[str, int]:
        """Return the distinct ports to listen on, keyed by setting name."""
        return {name: getattr(self, name) for name in _PORTS if self.listener_of(name) == name}

    def listener_of(self, name: str) -> str:
        """Return the first setting with the same port as `name`. Each 0 is a separate free port."""
        port = getattr(self, name)
        if port <= 0:
            return "port" if port else name
        return next(other for other in _PORTS if getattr(self, other) == port)
