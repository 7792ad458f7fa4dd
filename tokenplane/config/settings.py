"""The commands' own settings. Those of a component are in that component's settings.py.

A struct's docstring is the heading of its section in --help.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from data_plane.runtime.settings import RELOADABLE, SECRET
from data_plane.sidecar.settings import UpstreamTable

POSITIONAL = {"positional": True}

_Count = Annotated[int, Meta(ge=0, le=1024)]


class FileSettings(Struct, frozen=True):
    """The config file."""

    config: Annotated[
        str, Meta(description="a TOML file of settings; flags and variables override it")
    ] = ""


class LogSettings(Struct, frozen=True):
    """Logging to standard error."""

    log_level: Annotated[
        Literal["debug", "info", "warning", "error"],
        Meta(description="the minimum level; info logs one line per request"),
        RELOADABLE,
    ] = "info"
    log_format: Annotated[
        Literal["text", "json"],
        Meta(description="json writes one object per line"),
    ] = "text"


class ServeSettings(Struct, frozen=True):
    """The gRPC port and the facade processes."""

    grpc_host: Annotated[
        str, Meta(description="the address for engines and gRPC clients (default: --host)")
    ] = ""
    grpc_port: Annotated[
        int, Meta(ge=0, le=65535, description="the port for engines and gRPC clients")
    ] = 50051
    workers: Annotated[
        int,
        Meta(
            ge=0,
            le=256,
            description="facade processes that share --port "
            "(default: 1 for up; for serve, the facade runs in the main process)",
        ),
    ] = 0


class UpstreamSettings(Struct, frozen=True):
    """HTTP engines whose sidecars run inside this process."""

    upstream: Annotated[
        tuple[UpstreamTable | str, ...],
        Meta(description="an engine's URL, or a table of its settings; [[upstream]] in the file"),
        RELOADABLE,
    ] = ()
    server_hosts: Annotated[
        tuple[str, ...],
        Meta(description="engines' hosts, one for each of --server-ports"),
        RELOADABLE,
    ] = ()
    server_ports: Annotated[
        tuple[Annotated[int, Meta(ge=1, le=65535)], ...],
        Meta(description="engines' ports, one for each of --server-hosts"),
        RELOADABLE,
    ] = ()
    prefill_addr: Annotated[
        tuple[str, ...], Meta(description="a prefill engine's URL or socket path"), RELOADABLE
    ] = ()
    decode_addr: Annotated[
        tuple[str, ...], Meta(description="a decode engine's URL or socket path"), RELOADABLE
    ] = ()
    registered_api_key: Annotated[
        str,
        Meta(
            description="the API key to send to engines that POST /register "
            "(default: --upstream-api-key if no upstream is configured, else none)",
            extra=SECRET,
        ),
        RELOADABLE,
    ] = ""

    def __post_init__(self) -> None:
        hosts, ports = len(self.server_hosts), len(self.server_ports)
        if hosts != ports:
            raise ValueError(
                f"--server-hosts has {hosts} values and --server-ports has {ports}; "
                "give one port for each host"
            )


class UpSettings(Struct, frozen=True):
    """How many engines to start."""

    engines: Annotated[
        _Count | None,
        Meta(description="mixed engines (default: 1, or 0 with --prefill or --decode)"),
    ] = None
    prefill: Annotated[int, Meta(ge=0, le=1024, description="prefill engines")] = 0
    decode: Annotated[int, Meta(ge=0, le=1024, description="decode engines")] = 0


class EngineSettings(Struct, frozen=True):
    """The kind of engine."""

    simulated: Annotated[
        bool, Meta(description="generate placeholder text at a set speed, without a model")
    ] = False


class AttachSettings(Struct, frozen=True):
    """The engine to attach."""

    url: Annotated[str, Meta(description="the engine's URL or socket path", extra=POSITIONAL)]


class ReadinessSettings(Struct, frozen=True):
    """Support for readiness probes."""

    ready_file: Annotated[
        str, Meta(description="a file that exists only while the engine is attached to a replica")
    ] = ""


class ReplicaSettings(Struct, frozen=True):
    """The control plane's address."""

    control_plane: Annotated[
        tuple[str, ...],
        Meta(description="HOST:PORT or unix:PATH of a replica; a reachable one is used"),
    ] = ("127.0.0.1:50051",)


class OutputSettings(Struct, frozen=True):
    """The output format."""

    json: Annotated[bool, Meta(description="print JSON")] = False


class TopSettings(Struct, frozen=True):
    """The live view."""

    interval: Annotated[float, Meta(ge=0.1, le=3600, description="seconds between updates")] = 1.0


class DashboardSettings(Struct, frozen=True):
    """Where the dashboard is served."""

    router_url: Annotated[
        str,
        Meta(description="the router's HTTP address (default: its own port)", extra=POSITIONAL),
    ] = ""


class DrainSettings(Struct, frozen=True):
    """The engines to drain."""

    engine: Annotated[tuple[str, ...], Meta(description="an engine's name", extra=POSITIONAL)]
    wait: Annotated[bool, Meta(description="wait until its running requests have finished")] = False
    reason: Annotated[
        str, Meta(max_length=200, description="a reason, shown to other operators")
    ] = ""


class ModelSettings(Struct, frozen=True):
    """The model to act on."""

    model: Annotated[str, Meta(description="the model (default: the fleet's only one)")] = ""


class ResumeSettings(Struct, frozen=True):
    """The engines or the model to resume."""

    engine: Annotated[
        tuple[str, ...],
        Meta(
            description="a drained engine's name; without one, a paused model is resumed",
            extra=POSITIONAL,
        ),
    ] = ()
    weights_version: Annotated[
        str | None, Meta(description="the version of the weights that were loaded during the pause")
    ] = None


class PoisonSettings(Struct, frozen=True):
    """The poison requests to accept again."""

    hash: Annotated[
        tuple[str, ...], Meta(description="a hash that `poison list` shows", extra=POSITIONAL)
    ] = ()
    all: Annotated[bool, Meta(description="clear every poison request")] = False


class AdapterSettings(Struct, frozen=True):
    """The adapter, and its engines."""

    adapter: Annotated[
        str, Meta(description="the model name by which clients select it", extra=POSITIONAL)
    ]
    engine: Annotated[
        tuple[str, ...], Meta(description="an engine's name (default: all engines of the model)")
    ] = ()


class AdapterSourceSettings(Struct, frozen=True):
    """The adapter's source."""

    source: Annotated[
        str,
        Meta(
            description="a Hugging Face repository, or a folder on the engines' hosts",
            extra=POSITIONAL,
        ),
    ]


class ExplainSettings(Struct, frozen=True):
    """The request to explain."""

    prompt: Annotated[
        str, Meta(description="the user's message of a chat request", extra=POSITIONAL)
    ] = "Hello"
    body: Annotated[
        str,
        Meta(
            description="a file with the JSON of a chat, completion or embedding request, "
            "in place of PROMPT; - is standard input"
        ),
    ] = ""
    session: Annotated[str, Meta(description="the request's session key")] = ""


class RolloutSettings(Struct, frozen=True):
    """The new weights."""

    weights_version: Annotated[
        str,
        Meta(
            description="the new version; engines that have it are skipped (default: a timestamp)"
        ),
    ] = ""
    source: Annotated[
        str,
        Meta(
            description="a Hugging Face repository, or a folder on the engines' hosts "
            "(default: the current source)"
        ),
    ] = ""
    step_timeout: Annotated[
        float,
        Meta(gt=0, description="timeout in seconds for each engine's drain, reload and check"),
    ] = 1800.0


class EventsSettings(Struct, frozen=True):
    """Which events to show."""

    last: Annotated[int, Meta(ge=1, le=2000, description="how many past events to print first")] = (
        20
    )
    follow: Annotated[bool, Meta(description="keep printing new events")] = True


class RequestSettings(Struct, frozen=True):
    """The request to look up, or the requests to list."""

    request_id: Annotated[
        str,
        Meta(
            description="its X-Request-Id (default: list the last hour's slow and failed requests)",
            extra=POSITIONAL,
        ),
    ] = ""
    failed: Annotated[bool, Meta(description="list only the failed requests")] = False
    slowest: Annotated[
        bool, Meta(description="list the requests with the longest TTFT in the last 5 minutes")
    ] = False


class UsageSettings(Struct, frozen=True):
    """Which usage to show, and how."""

    days: Annotated[
        int, Meta(ge=1, le=400, description="the number of UTC days to cover, including today")
    ] = 30
    by_day: Annotated[bool, Meta(description="break the usage down by day")] = False
    by_key: Annotated[bool, Meta(description="break the usage down by key or JWT subject")] = False
    csv: Annotated[bool, Meta(description="print CSV")] = False


class KeySettings(Struct, frozen=True):
    """The API key to generate."""

    key_name: Annotated[str, Meta(description="its name in logs and lists", extra=POSITIONAL)]
    team: Annotated[str, Meta(description="its team (default: the key is its own team)")] = ""


class ConnectSettings(Struct, frozen=True):
    """The coding agent, and the router that it should use."""

    agent: Annotated[
        Literal["codex", "claude-code", "opencode"],
        Meta(description="codex, claude-code or opencode", extra=POSITIONAL),
    ]
    url: Annotated[
        str, Meta(description="the router's HTTP address, as the agent sees it", extra=POSITIONAL)
    ] = "http://127.0.0.1:8000"
    client_key: Annotated[
        str,
        Meta(
            description="your API key, if the router needs one; "
            "the agent reads it from TOKENPLANE_CLIENT_KEY",
            extra=SECRET,
        ),
    ] = ""
    context_tokens: Annotated[
        int,
        Meta(ge=0, le=1 << 31, description="the model's context size (default: ask the router)"),
    ] = 0
    write: Annotated[
        bool, Meta(description="merge the settings into the agent's own file, and keep a backup")
    ] = False


class ClientSettings(Struct, frozen=True):
    """The router, and your API key."""

    url: Annotated[str, Meta(description="the router's HTTP address")] = "http://127.0.0.1:8000"
    client_key: Annotated[
        str, Meta(description="your API key, if the router needs one", extra=SECRET)
    ] = ""


class BatchRunSettings(Struct, frozen=True):
    """The files of a batch."""

    input: Annotated[
        str, Meta(description="a JSONL file of requests, in OpenAI's format", extra=POSITIONAL)
    ]
    output: Annotated[str, Meta(description="the file for the results and errors; also -o")]
    completion_window: Annotated[
        str, Meta(description="the time that the batch may take, such as 90m or 3d")
    ] = "24h"


class BatchCancelSettings(Struct, frozen=True):
    """The batch to cancel."""

    batch_id: Annotated[str, Meta(description="the batch's id", extra=POSITIONAL)]


class CheckSettings(Struct, frozen=True):
    """The file to validate."""

    file: Annotated[str, Meta(description="the config file", extra=POSITIONAL)]
    command: Annotated[
        Literal["", "up", "serve", "facade", "engine", "attach"],
        Meta(description="validate it only for this command (default: all commands)"),
    ] = ""
