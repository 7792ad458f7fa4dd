"""The table of all commands, with the groups of settings that each one accepts."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from control_plane.observe.settings import TelemetrySettings
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.settings import SimulateSettings
from control_plane.store.settings import SharingSettings
from data_plane.access.settings import AccessSettings
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.options import Group, Option
from data_plane.runtime.settings import ProcessSettings
from data_plane.sdk.settings import LinkSettings
from data_plane.sidecar.settings import SidecarSettings
from data_plane.simulated.settings import SimulatedSettings
from tokenplane.config import key_settings, settings


@dataclass(frozen=True)
class Command:
    """One subcommand of `tokenplane`.

    `entry` is "module:function", relative to the `tokenplane` package. It is imported only when the
    command runs, which keeps startup fast. `kind` determines the function's signature:

        service   async def entry(config: Configuration, lifetime: Lifetime)
        client    async def entry(config: Configuration, admin: Admin)
        local     def entry(config: Configuration)
    """

    name: str
    summary: str
    kind: Literal["service", "client", "local"]
    entry: str
    groups: tuple[Group, ...]

    @cached_property
    def options(self) -> dict[str, Option]:
        """The options by key. A key in two structs is one flag, with the first one's help text."""
        options: dict[str, Option] = {}
        for group in self.groups:
            for option in group.options:
                options.setdefault(option.key, option)
        return options

    @cached_property
    def reloadable_keys(self) -> set[str]:
        """The settings that a running process can change. Every struct with the key must agree."""
        options = [option for group in self.groups for option in group.options]
        return self.options.keys() - {option.key for option in options if not option.reloadable}

    @property
    def first_word(self) -> str:
        """The name of the command's table in the config file, such as `adapter`."""
        return self.name.split()[0]

    @property
    def positionals(self) -> list[Option]:
        """The positional arguments, in order. Only the last may take several values."""
        return [option for option in self.options.values() if option.positional]


_FILE = Group("config", settings.FileSettings)
_OUTPUT = Group("output", settings.OutputSettings)
_REPLICAS = Group("replicas", settings.ReplicaSettings)
_MODEL = Group("model", settings.ModelSettings)
_ADAPTER = Group("adapter", settings.AdapterSettings)
_KEY_NAME = Group("name", key_settings.KeyNameSettings)
_EXPIRY = Group("expiry", key_settings.ExpirySettings)
_API_USER = Group("client", settings.ClientSettings)
_SIDECAR = Group("sidecar", SidecarSettings)
_LINK = Group("link", LinkSettings)
_READINESS = Group("readiness", settings.ReadinessSettings)
_PROCESS = (Group("process", ProcessSettings), Group("log", settings.LogSettings), _FILE)
_CLIENT_AUTH_KEYS = ("api_key", "team", "subject", "oidc", "encryption_secret")
_LISTENER = (Group("access", AccessSettings), *_PROCESS)
_ENGINE = (
    Group("engine", settings.EngineSettings),
    Group("embedded", EmbeddedSettings),
    Group("simulated", SimulatedSettings),
)
_SERVE = (
    Group("http", FacadeSettings),
    Group("serve", settings.ServeSettings),
    Group("upstream", settings.UpstreamSettings),
    Group("control", ControlSettings),
    Group("routing", RoutingSettings),
    Group("sharing", SharingSettings),
    Group("telemetry", TelemetrySettings),
    _SIDECAR,
    Group("link", LinkSettings, without=("control_plane", "name", "role", "served_model_name")),
    *_LISTENER,
)
_CLIENT = (
    _OUTPUT,
    _REPLICAS,
    Group(
        "access", AccessSettings, (*_CLIENT_AUTH_KEYS, "engine_secret", "insecure", "tls_client_ca")
    ),
    _FILE,
)
_ALL = (
    Command(
        "up",
        "Run a control plane, a facade and embedded engines, as separate processes.",
        "service",
        "app.up:up",
        (Group("up", settings.UpSettings), *_ENGINE, *_SERVE),
    ),
    Command("serve", "Run a control plane and a facade.", "service", "app.serve:serve", _SERVE),
    Command(
        "facade",
        "Run only the HTTP facade, in front of one or more control planes.",
        "service",
        "app.facade:facade",
        (_REPLICAS, Group("http", FacadeSettings), *_LISTENER),
    ),
    Command(
        "engine",
        "Run the embedded engine, or a simulated one.",
        "service",
        "app.engine:engine",
        (
            *_ENGINE,
            _LINK,
            _READINESS,
            Group("access", AccessSettings, (*_CLIENT_AUTH_KEYS, "admin_secret")),
            *_PROCESS,
        ),
    ),
    Command(
        "attach",
        "Attach vLLM, SGLang, FastDeploy, llama.cpp, Ollama or a compatible server to the fleet.",
        "service",
        "app.engine:attach",
        (
            Group("attach", settings.AttachSettings),
            _LINK,
            _READINESS,
            _SIDECAR,
            Group(
                "access",
                AccessSettings,
                (*_CLIENT_AUTH_KEYS, "admin_secret", "insecure", "tls_client_ca"),
            ),
            *_PROCESS,
        ),
    ),
    Command(
        "status",
        "List the current problems, the models and the engines.",
        "client",
        "cli.status:status",
        _CLIENT,
    ),
    Command(
        "top",
        "Show the fleet's status and throughput, updated live.",
        "client",
        "cli.top:top",
        (Group("top", settings.TopSettings), *_CLIENT),
    ),
    Command(
        "dashboard",
        "Print a link to the dashboard that includes the admin secret.",
        "client",
        "cli.dashboard:dashboard",
        (Group("dashboard", settings.DashboardSettings), *_CLIENT),
    ),
    Command(
        "events",
        "Print the fleet's recent events, and follow new ones.",
        "client",
        "cli.events:events",
        (Group("events", settings.EventsSettings), *_CLIENT),
    ),
    Command(
        "request",
        "Show a request's timeline, or list slow and failed requests.",
        "client",
        "cli.timeline:request",
        (Group("request", settings.RequestSettings), *_CLIENT),
    ),
    Command(
        "usage",
        "Show request and token usage by team or key, and model.",
        "client",
        "cli.usage:usage",
        (Group("usage", settings.UsageSettings), *_CLIENT),
    ),
    Command(
        "drain",
        "Stop routing new requests to an engine.",
        "client",
        "cli.maintenance:drain",
        (Group("drain", settings.DrainSettings), *_CLIENT),
    ),
    Command(
        "pause",
        "Finish a model's running requests and queue new ones, so that weights can be updated.",
        "client",
        "cli.maintenance:pause",
        (_MODEL, *_CLIENT),
    ),
    Command(
        "resume",
        "Return a drained engine or a paused model to service.",
        "client",
        "cli.maintenance:resume",
        (Group("resume", settings.ResumeSettings), _MODEL, *_CLIENT),
    ),
    Command(
        "explain",
        "Show where a request would be routed, and why.",
        "client",
        "cli.explain:explain",
        (Group("explain", settings.ExplainSettings), _MODEL, *_CLIENT),
    ),
    Command(
        "rollout",
        "Load new weights on one engine at a time, while the others keep serving.",
        "client",
        "cli.rollout:rollout",
        (Group("rollout", settings.RolloutSettings), _MODEL, *_CLIENT),
    ),
    Command(
        "adapter load",
        "Load a LoRA adapter on a model's engines. Clients select it by its name.",
        "client",
        "cli.adapter:load",
        (_ADAPTER, Group("source", settings.AdapterSourceSettings), _MODEL, *_CLIENT),
    ),
    Command(
        "adapter unload",
        "Unload a LoRA adapter from the engines.",
        "client",
        "cli.adapter:unload",
        (_ADAPTER, _MODEL, *_CLIENT),
    ),
    Command(
        "poison list",
        "List the poison requests, which are rejected because they crashed engines.",
        "client",
        "cli.poison:show",
        _CLIENT,
    ),
    Command(
        "poison clear",
        "Accept poison requests again.",
        "client",
        "cli.poison:clear",
        (Group("poison", settings.PoisonSettings), *_CLIENT),
    ),
    Command(
        "keys create",
        "Issue an API key, which works at once and needs no change to the config file.",
        "client",
        "cli.keys:create",
        (_KEY_NAME, Group("limits", key_settings.NewKeySettings), _EXPIRY, *_CLIENT),
    ),
    Command("keys list", "List the issued API keys.", "client", "cli.keys:show", _CLIENT),
    Command(
        "keys expire",
        "Change when an issued API key expires. Without --expires, it expires now.",
        "client",
        "cli.keys:expire",
        (_KEY_NAME, _EXPIRY, *_CLIENT),
    ),
    Command(
        "keys revoke",
        "Revoke an issued API key for good, and free its name.",
        "client",
        "cli.keys:revoke",
        (_KEY_NAME, *_CLIENT),
    ),
    Command(
        "key",
        "Generate an API key, and print its entry for the config file.",
        "local",
        "cli.key:key",
        (Group("key", settings.KeySettings), _OUTPUT),
    ),
    Command(
        "connect",
        "Print the configuration that points Codex, Claude Code or OpenCode at a router.",
        "local",
        "cli.connect:connect",
        (Group("connect", settings.ConnectSettings), _MODEL, _OUTPUT, _FILE),
    ),
    Command(
        "batch run",
        "Run a file of requests on idle capacity, and save the results.",
        "local",
        "cli.batch:run",
        (Group("batch", settings.BatchRunSettings), _API_USER, _FILE),
    ),
    Command(
        "batch cancel",
        "Cancel a batch. Its results so far are kept.",
        "local",
        "cli.batch:cancel",
        (Group("cancel", settings.BatchCancelSettings), _API_USER, _FILE),
    ),
    Command(
        "check",
        "Validate a config file.",
        "local",
        "cli.check:check",
        (Group("check", settings.CheckSettings),),
    ),
    Command(
        "simulate",
        "Replay a trace through the control plane against simulated engines.",
        "local",
        "cli.simulate:run",
        (Group("simulate", SimulateSettings), _OUTPUT, _FILE),
    ),
)
COMMANDS = {command.name: command for command in _ALL}


FIRST_WORDS = tuple(dict.fromkeys(command.first_word for command in _ALL))


def known_keys(first_word: str = "") -> set[str]:
    """Return the setting keys of all commands, or only of those with this first word."""
    commands = [command for command in _ALL if first_word in ("", command.first_word)]
    return {x.key for command in commands for x in command.options.values() if not x.flag_only}
