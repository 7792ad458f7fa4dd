"""Settings of the sidecar."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import SECRET


class SidecarSettings(Struct, frozen=True):
    """How a sidecar talks to its engine."""

    dialect: Annotated[
        Literal["", "vllm", "sglang", "fastdeploy", "llamacpp", "ollama", "openai"],
        Meta(description="the kind of engine (default: found by itself)"),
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
        str, Meta(description="the key to show the engine (default: $OPENAI_API_KEY)", extra=SECRET)
    ] = ""
    upstream_admin_key: Annotated[
        str,
        Meta(
            description="the key for commands, such as SGLang's --admin-api-key "
            "(default: --upstream-api-key)",
            extra=SECRET,
        ),
    ] = ""
    upstream_tls_ca: Annotated[
        str, Meta(description="PEM authority of an https engine (default: the system's)")
    ] = ""
    upstream_tls_cert: Annotated[
        str, Meta(description="PEM certificate to show an https engine")
    ] = ""
    upstream_tls_key: Annotated[str, Meta(description="PEM private key of --upstream-tls-cert")] = (
        ""
    )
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
