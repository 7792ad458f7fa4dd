"""Flags, variables and the config file, without starting a process."""

import codecs
from pathlib import Path

import pytest

from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings, RouteSettings
from control_plane.store.settings import SharingSettings
from data_plane.access.callers import Limits
from data_plane.access.keys import Access, Caller
from data_plane.access.settings import AccessSettings
from data_plane.contract.steering import PRIORITIES
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.facade.settings import FacadeSettings
from data_plane.runtime.options import UsageError
from data_plane.sidecar.settings import UpstreamTable
from data_plane.simulated.settings import SimulatedSettings
from tokenplane.config.commands import COMMANDS
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import UpstreamSettings

VERSION_1 = Path(__file__).parent / "fixtures" / "version-1.toml"
SECRET = "s3cr3t-value"


def load(line, **variables):
    command, *words = line.split() if isinstance(line, str) else line
    environment = {f"TOKENPLANE_{name}": value for name, value in variables.items()}
    return Configuration.load(COMMANDS[command], words, environment)


def refusal(line, **variables):
    with pytest.raises(UsageError) as raised:
        config = load(line, **variables)
        for group in config.command.groups:
            config.get(group.struct)
    assert "\n" not in str(raised.value)
    return str(raised.value)


@pytest.fixture
def file(tmp_path):
    def write(content):
        path = tmp_path / "tokenplane.toml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def test_flags_override_variables_and_variables_override_the_file(file):
    path = file('port = 1\nhost = "file"\nmetrics_port = 1')
    settings = load("serve --port 3", CONFIG=str(path), PORT="2", HOST="variable").get(
        FacadeSettings
    )
    assert (settings.port, settings.host, settings.metrics_port) == (3, "variable", 1)


@pytest.mark.parametrize("name", [x for x in COMMANDS if x not in ("key", "check")])
def test_every_setting_is_a_flag_a_variable_and_a_key(name, file):
    command = COMMANDS[name]
    required = {x.variable: [*x.choices, "x"][0] for x in command.options.values() if x.required}
    for option in command.options.values():
        if option.key == "config" or option.flag_only:
            continue
        if option.key == "oidc":
            text = '{issuer = "https://login.example", audience = "x"}'
        elif option.switch:
            text = "false" if option.default else "true"
        elif option.choices:
            text = option.choices[-1]
        elif option.placeholder == "N":
            default = option.default[0] if option.repeats and option.default else option.default
            text = str(default or 1)
        else:
            text = (
                '{name = "x"}'
                if option.key in ("team", "subject", "route") and option.repeats
                else "x"
            )
        path = file(f"[{command.first_word}]\n{option.key} = '{text}'")
        others = {name: value for name, value in required.items() if name != option.variable}
        flag, variable, key = (
            Configuration.load(command, words, others | environment).given[option.key]
            for words, environment in [
                ([f"{option.flag}={text}"], {}),
                ([], {option.variable: text}),
                (["--config", str(path)], {}),
            ]
        )
        assert flag == variable == key


@pytest.mark.parametrize(
    ("line", "key", "value"),
    [
        ("serve --port=9", "port", 9),
        ("serve --port 8 --port 9", "port", 9),
        ("serve --max_retries 5", "max_retries", 5),
        ("serve --max-waiting-time -1", "max_waiting_time", -1.0),
        ("serve --no-resume", "resume", False),
        ("serve --no-resume --resume", "resume", True),
        ("serve --splitwise=no", "splitwise", False),
        ("serve --splitwise True --port 1", "splitwise", True),
        ("serve --upstream a --upstream b c,d", "upstream", ("a", "b", "c", "d")),
        ("serve --server-hosts a b --server-ports 1 2", "server_ports", (1, 2)),
        ("serve --api-key name=a,key=b --api-key c", "api_key", ("name=a,key=b", "c")),
        ("attach --control-plane a:1 b:2 http://e", "url", "http://e"),
        ("attach --control-plane a:1 b:2 http://e", "control_plane", ("a:1", "b:2")),
        ("attach http://e --control-plane a:1 b:2", "control_plane", ("a:1", "b:2")),
        ("attach --name n http://e", "url", "http://e"),
        ("drain --control-plane a:1 one two", "engine", ("one", "two")),
        ("drain --wait one", "engine", ("one",)),
        ("drain -- --odd", "engine", ("--odd",)),
        ("resume --control-plane a:1 one", "engine", ("one",)),
    ],
)
def test_flags(line, key, value):
    assert load(line).given[key] == value


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("UPSTREAM", "http://a http://b", ("http://a", "http://b")),
        ("UPSTREAM", "http://a, http://b", ("http://a", "http://b")),
        ("UPSTREAM", '["/run/my engine.sock"]', ("/run/my engine.sock",)),
        ("UPSTREAM", '["A","B"]', ("A", "B")),
        ("UPSTREAM", "[]", ()),
        ("UPSTREAM", "[::1]:8000", ("[::1]:8000",)),
        ("UPSTREAM", "[2001:db8::1]:8000", ("[2001:db8::1]:8000",)),
        ("SERVER_PORTS", "[1, 2]", (1, 2)),
        ("API_KEY", "name=a,key=b\nc\n", ("name=a,key=b", "c")),
        ("PORT", " 9\r", 9),
        ("RESUME", "OFF", False),
        ("LOG_LEVEL", "INFO", "info"),
        ("PORT", "", None),
    ],
)
def test_variables(name, text, value):
    assert load("serve", **{name: text}).given.get(name.lower()) == value


def test_the_variables_of_kubernetes_services_are_ignored(capsys):
    config = load(
        "serve",
        PORT="tcp://10.0.0.1:8000",
        GRPC_PORT="tcp://10.0.0.2:50051",
        SERVICE_HOST="10.0.0.1",
        SERVICE_PORT="8000",
        SERVICE_PORT_HTTP="8000",
        CONTROL_PLANE_SERVICE_HOST="10.0.0.2",
        PORT_8000_TCP="tcp://10.0.0.1:8000",
        PORT_8000_TCP_ADDR="10.0.0.1",
        METRICS_PORT_9090_TCP_PORT="9090",
    )
    assert config.given == {}
    assert capsys.readouterr().err == ""


def test_a_variable_of_another_command_or_program_does_not_stop_a_start(capsys):
    assert load("serve", ROLE="decode", ZZZ_QQQ="1").given == {}
    assert capsys.readouterr().err.count("TOKENPLANE_") == 1


def test_one_flag_sets_a_key_that_two_structs_have_and_each_keeps_its_default():
    structs = (EmbeddedSettings, SimulatedSettings)
    assert [load("engine --model m").get(struct).model for struct in structs] == ["m", "m"]
    assert [load("engine").get(struct) for struct in structs] == [struct() for struct in structs]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --polcy random", "no flag --polcy; did you mean --policy?"),
        ("serve --policy round-robin", "not 'round-robin'; did you mean round_robin?"),
        ("serve --role decode", "it belongs to: engine, attach"),
        ("serve --port", "--port needs a value"),
        ("serve --port 1 2", "--port takes one value"),
        ("serve --port 70000", "--port must be a whole number (at least 0 and at most 65535)"),
        ("serve --port 1.5", "not '1.5'"),
        ("serve --retry-delay nan", "--retry-delay must be a number"),
        ("serve --retry-delay inf", "--retry-delay must be a number"),
        ("serve --no-resume=true", "--no-resume takes no value"),
        ("serve --server-hosts a b --server-ports 1", "one port for each host"),
        ("serve extra", "too many arguments"),
        ("serve -p 1", "no flag -p"),
        ("attach", "needs URL"),
        ("attach a b", "too many arguments"),
        ("up --engines -1", "at least 0"),
        ("serve --config /no/such/file", "No such file"),
        (["engine", "--name", "\udcff"], "--name must be text"),
    ],
)
def test_a_mistake_in_a_flag_is_named(line, message):
    assert message in refusal(line)


def test_a_table_in_a_flag_or_a_variable_is_written_as_in_the_file():
    table = '{name = "pub", split = {"a-1.5" = 9, b = 1}}'
    for config in (load(["serve", "--route", table]), load("serve", ROUTE=f"[{table}]")):
        [route] = config.get(ControlSettings).route
        assert (route.name, route.split) == ("pub", {"a-1.5": 9, "b": 1})
    assert 'a table as {name = "a"}' in refusal(["serve", "--route", '{"name": "pub"}'])


def test_a_mistake_in_a_variable_is_named():
    assert "TOKENPLANE_POLCY is not a setting; did you mean TOKENPLANE_POLICY?" in refusal(
        "serve", POLCY="random"
    )
    assert "did you mean TOKENPLANE_PORT?" in refusal("serve", port="1")
    assert "TOKENPLANE_RESUME must be true or false, not 'maybe'" in refusal(
        "serve", RESUME="maybe"
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('polcy = "random"', "unknown setting 'polcy'; did you mean policy?"),
        ("Port = 1", "did you mean port?"),
        ("[srve]\nport = 1", "unknown table 'srve'; did you mean serve?"),
        ("[attach]\ncapasity = 1", "[attach]: unknown setting 'capasity'; did you mean capacity?"),
        ("[attach]\nport = 1", "this command has no setting port"),
        ("port = true", "port must be a whole number"),
        ("weights_version = 1.10", "weights_version must be text"),
        ("max-retries = 1\nmax_retries = 2", "max_retries is set twice"),
        ("\nhost = localhost", "line 2, column 8"),
        ("host: localhost", "line 1, column 5"),
        ("resume = False", "line 1, column 10"),
        ("host = \u201ca\u201d", "line 1, column 8"),
        ('[[api_key]]\nkey = "a"\nport = 1', "port is inside an api_key table"),
        (
            "version = 2\nfrom_the_future = 1",
            "has format version 2, and this Tokenplane reads up to 1",
        ),
        ('version = "0.1.0"', "write version = 1"),
        ('host = "café"'.encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(content, message, file):
    path = file(content)
    line = refusal(f"serve --config {path}")
    assert message in line
    assert str(path) in line


@pytest.mark.parametrize(
    "save",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r").encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        lambda text: text.encode("utf-16-le"),
    ],
    ids=["plain", "bom-crlf", "cr", "utf-16", "utf-16-be", "utf-16-without-bom"],
)
def test_a_version_1_file_serves_several_commands_however_it_was_saved(save, file):
    path = file(save(VERSION_1.read_text(encoding="utf-8")))
    serve = load(f"serve --config {path}")
    assert serve.get(FacadeSettings) == FacadeSettings(host="0.0.0.0", port=9000)
    assert serve.get(RoutingSettings) == RoutingSettings(policy="round_robin", max_waiting_time=2.5)
    assert serve.get(ControlSettings) == ControlSettings(resume=False)
    assert serve.get(UpstreamSettings).upstream == ("http://10.0.0.3:8000", "http://10.0.0.4:8000")
    access = Access(serve.get(AccessSettings))
    assert access.client("first-key") == Caller(
        "café", "café", PRIORITIES["high"], (Limits("key", "café", max_concurrency=8),)
    )
    assert access.client("second-key").name == "key2"

    assert load(f"facade --config {path}").get(FacadeSettings) == FacadeSettings(port=9001)
    assert load(f"attach --config {path}").given == {
        "config": str(path),
        "engine_secret": "engine-secret",
        "control_plane": ("10.0.0.1:50051", "10.0.0.2:50051"),
        "log_format": "json",
        "url": "http://127.0.0.1:8001",
        "capacity": 32,
        "weights_version": "2",
    }


def test_a_version_1_file_with_teams_routes_and_a_store_keeps_its_meaning():
    serve = load(f"serve --config {VERSION_1.with_stem('version-1-teams')}")
    caller = Access(serve.get(AccessSettings)).client("first-key")
    assert (caller.name, caller.team, caller.models) == ("laptop", "search", {"chat"})
    assert (caller.weight, caller.priority) == (3, PRIORITIES["high"])
    assert caller.limits == (Limits("team", "search", 100, 600, 2_000_000, 900_000_000),)
    assert serve.get(AccessSettings).team[0].private_cache
    (route,), (upstream,) = serve.get(ControlSettings).route, serve.get(UpstreamSettings).upstream
    assert route == RouteSettings("chat", {"stable": 90, "tuned": 10}, ("small",), 2)
    assert upstream == UpstreamTable(
        "http://10.0.0.5:8001", "engine-key", "prefill", "gpu-5", ("stable",), 64
    )
    sharing = serve.get(SharingSettings)
    assert (sharing.store, sharing.peer) == ("redis://127.0.0.1:6379/0", ("10.0.0.2:50051",))


def test_no_error_quotes_a_secret(file):
    lines = [
        refusal(f"serve --api-kye {SECRET}"),
        refusal(f"serve --api-kye={SECRET}"),
        refusal(["serve", f"--api-key {SECRET}"]),
        refusal(f"serve --admin-secret two {SECRET}"),
        refusal(f"serve --insecure {SECRET}"),
        refusal(f"serve {SECRET}"),
        refusal(f"serve -k{SECRET}"),
        refusal(f"serve --port http://user:{SECRET}@host"),
        refusal("serve", API_KYE=SECRET),
        refusal("serve", API_KEY=f'["{SECRET}'),
        *(
            refusal(f"serve --config {file(content)}")
            for content in [
                f"admin_secret = {SECRET}",
                f'admin_secret = ["{SECRET}"]',
                f'admin_secert = "{SECRET}"',
                f'api_key = [{{key = "{SECRET},"}}]',
            ]
        ),
    ]
    assert not [line for line in lines if SECRET in line]


def test_redacted_settings_hide_secrets():
    shown = load(
        f"serve --api-key a{SECRET} b{SECRET} --admin-secret {SECRET} --upstream-api-key {SECRET} "
        f"--upstream http://user:{SECRET}@host:1/v1 "
        f"--store redis+sentinel://:{SECRET}@host/main?sentinel_password={SECRET}"
    ).redacted()
    assert SECRET not in repr(shown)
    assert shown["upstream"] == ["http://***@host:1/v1"]
    assert (shown["admin_secret"], shown["engine_secret"], shown["port"]) == ("***", "", 8000)


def test_a_setting_is_reloadable_only_where_every_struct_that_has_it_declares_so():
    serve, attach = COMMANDS["serve"].reloadable_keys, COMMANDS["attach"].reloadable_keys
    assert {"api_key", "log_level", "policy", "max_hold_time", "upstream", "capacity"} <= serve
    assert not {"port", "insecure", "log_format", "heartbeat_timeout", "state_dir"} & serve
    assert "served_model_name" in attach - serve
