"""Settings of the sidecar."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE, SECRET, check_names

#: Each name is a package in `engines/`, where "openai" is `generic`. "" detects the engine.
DialectName = Literal["", "vllm", "sglang", "fastdeploy", "llamacpp", "ollama", "openai", "outside"]


class UpstreamTable(Struct, frozen=True):
    """One upstream's own settings. Omitted values come from the general settings."""

    url: Annotated[str, Meta(description="the engine's URL or socket path")]
    key: Annotated[
        str | None, Meta(description="its API key; an empty value sends no key", extra=SECRET)
    ] = None
    role: Annotated[
        Literal["", "mixed", "prefill", "decode"], Meta(description="its role in disaggregation")
    ] = ""
    name: Annotated[str, Meta(max_length=200, description="the engine's name in the fleet")] = ""
    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="a model's public name: PUBLIC=LOCAL, or PUBLIC for the first model"),
    ] = ()
    capacity: Annotated[
        int, Meta(ge=0, le=1_000_000, description="maximum concurrent requests")
    ] = 0
    dialect: Annotated[DialectName, Meta(description="the kind of engine")] = ""
    key_env: Annotated[
        str, Meta(description="the environment variable that holds its API key, instead of key")
    ] = ""

    def __post_init__(self) -> None:
        if self.key_env and self.key is not None:
            raise ValueError("give either key or key_env")
        check_names("upstream", filter(None, [self.name]))
        check_names("model", (each.partition("=")[0].strip() for each in self.served_model_name))
        if self.dialect == "outside" and self.role in ("prefill", "decode"):
            raise ValueError("an external provider cannot prefill or decode alone; remove its role")


class SidecarSettings(Struct, frozen=True):
    """How a sidecar talks to its engine."""

    dialect: Annotated[
        DialectName,
        Meta(
            description="the kind of engine, or outside for an external provider "
            "that only routes use (default: detected)"
        ),
    ] = ""
    context_limit: Annotated[
        int,
        Meta(ge=0, le=1 << 31, description="context length in tokens (default: the engine's own)"),
    ] = 0
    kv_transfer: Annotated[
        Literal["", "nixl", "mooncake", "bootstrap", "flat", "nested", "shared", "slots"],
        Meta(
            description="how a prefill or decode engine moves KV (default: nixl for vLLM, "
            "bootstrap for SGLang, flat or nested for FastDeploy, slots for llama.cpp, else shared)"
        ),
    ] = ""
    bootstrap_port: Annotated[
        int,
        Meta(
            ge=0,
            le=65535,
            description="a prefill engine's bootstrap port (default: SGLang's own, else 8998)",
        ),
    ] = 0
    bootstrap_host: Annotated[
        str,
        Meta(
            description="the address at which decode engines reach this prefill engine "
            "(default: the URL's host, or this machine's name if that is loopback)"
        ),
    ] = ""
    slot_save_path: Annotated[
        str, Meta(description="llama-server's --slot-save-path, so that used files are deleted")
    ] = ""
    kv_events: Annotated[
        str,
        Meta(
            description="where the engine publishes KV events, as tcp://HOST:PORT or ipc://PATH, "
            "then a comma and its replay socket; or off (default: reported by the engine)",
        ),
    ] = ""
    upstream_api_key: Annotated[
        str, Meta(description="the API key to send to the engine", extra=SECRET), RELOADABLE
    ] = ""
    upstream_admin_key: Annotated[
        str,
        Meta(
            description="the API key for admin routes, such as SGLang's --admin-api-key "
            "(default: --upstream-api-key)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ""
    upstream_tls_ca: Annotated[
        str,
        Meta(description="PEM CA file for an https engine (default: the system's)"),
        RELOADABLE,
    ] = ""
    upstream_tls_cert: Annotated[
        str, Meta(description="PEM client certificate for an https engine"), RELOADABLE
    ] = ""
    upstream_tls_key: Annotated[
        str, Meta(description="PEM private key of --upstream-tls-cert"), RELOADABLE
    ] = ""
    upstream_metrics_port: Annotated[
        int, Meta(ge=0, le=65535, description="the engine's metrics port, if it has its own")
    ] = 0
    upstream_controller_port: Annotated[
        int, Meta(ge=0, le=65535, description="a FastDeploy engine's --controller-port")
    ] = 0
    connect_timeout: Annotated[
        float, Meta(gt=0, description="seconds to open a connection to the engine")
    ] = 10.0
    probe_interval: Annotated[
        float, Meta(gt=0, description="seconds between probes of the engine's health and load")
    ] = 2.0
    probe_timeout: Annotated[float, Meta(gt=0, description="seconds before a probe times out")] = (
        10.0
    )
    probe_failures: Annotated[
        int,
        Meta(ge=1, description="consecutive probe timeouts that eject an engine with no output"),
    ] = 3
    freeze_timeout: Annotated[
        float,
        Meta(
            gt=0,
            description="seconds without any response before an engine's requests get a second "
            "attempt elsewhere; raise it for a server that answers nothing while it computes",
        ),
    ] = 6.0
    max_reply_bytes: Annotated[
        int, Meta(ge=1024, description="the largest unary reply or stream event from the engine")
    ] = 64 << 20
