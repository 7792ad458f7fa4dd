"""Settings of the sidecar."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE, SECRET, check_names

DialectName = Literal["", "vllm", "sglang", "fastdeploy", "llamacpp", "ollama", "openai", "outside"]


class UpstreamTable(Struct, frozen=True):
    """An upstream with settings of its own. What it leaves out comes from the general settings."""

    url: Annotated[str, Meta(description="the engine's URL or socket path")]
    key: Annotated[
        str | None, Meta(description="the key to show it; an empty one is none", extra=SECRET)
    ] = None
    role: Annotated[
        Literal["", "mixed", "prefill", "decode"], Meta(description="its part in a request")
    ] = ""
    name: Annotated[str, Meta(max_length=200, description="its engine's name")] = ""
    served_model_name: Annotated[
        tuple[str, ...],
        Meta(description="a model's public name: PUBLIC=LOCAL, or PUBLIC for the first model"),
    ] = ()
    capacity: Annotated[int, Meta(ge=0, le=1_000_000, description="its requests at once")] = 0
    dialect: Annotated[DialectName, Meta(description="the kind of engine")] = ""
    key_env: Annotated[
        str, Meta(description="the environment variable that holds its key, in place of key")
    ] = ""

    def __post_init__(self) -> None:
        if self.key_env and self.key is not None:
            raise ValueError("give either key or key_env")
        check_names("upstream", filter(None, [self.name]))
        check_names("model", (each.partition("=")[0].strip() for each in self.served_model_name))
        if self.dialect == "outside" and self.role in ("prefill", "decode"):
            raise ValueError("an outside service takes whole requests; remove its role")


class SidecarSettings(Struct, frozen=True):
    """How a sidecar talks to its engine."""

    dialect: Annotated[
        DialectName,
        Meta(
            description="the kind of engine, or outside for a service that only routes lead to "
            "(default: found by itself)"
        ),
    ] = ""
    context_limit: Annotated[
        int,
        Meta(ge=0, le=1 << 31, description="tokens in a context (default: the engine's own limit)"),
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
            "then a comma and its replay socket; or off (default: as the engine says)",
        ),
    ] = ""
    upstream_api_key: Annotated[
        str, Meta(description="the API key to send to the engine", extra=SECRET), RELOADABLE
    ] = ""
    upstream_admin_key: Annotated[
        str,
        Meta(
            description="the key for commands, such as SGLang's --admin-api-key "
            "(default: --upstream-api-key)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ""
    upstream_tls_ca: Annotated[
        str,
        Meta(description="PEM authority of an https engine (default: the system's)"),
        RELOADABLE,
    ] = ""
    upstream_tls_cert: Annotated[
        str, Meta(description="PEM certificate to show an https engine"), RELOADABLE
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
        float, Meta(gt=0, description="seconds between looks at the engine's health and load")
    ] = 2.0
    probe_timeout: Annotated[
        float, Meta(gt=0, description="seconds that the engine gets to answer a probe")
    ] = 10.0
    probe_failures: Annotated[
        int,
        Meta(ge=1, description="probes in a row that time out on a silent engine before it is out"),
    ] = 3
    freeze_timeout: Annotated[
        float,
        Meta(gt=0, description="seconds in which an engine answers nothing before its work moves"),
    ] = 6.0
    max_reply_bytes: Annotated[
        int, Meta(ge=1024, description="the largest unary reply or stream event from the engine")
    ] = 64 << 20
