"""The files in deploy/, held against the schemas and against the real product."""

import json
import re

import kubernetes_validate
import pytest
import yaml
from kubernetes_validate.utils import latest_version

from tests.engines.families.catalog import FAMILIES
from tests.harness.processes import ROOT, free_port, program
from tests.ops.served import CLIENT_KEY, Served, chat, samples
from tokenplane.config.commands import COMMANDS
from tokenplane.config.configuration import Configuration

DEPLOY = ROOT / "deploy"
FILES = yaml.safe_load((DEPLOY / "kubernetes" / "kustomization.yaml").read_text())["resources"]
RESOURCES = [
    resource
    for name in FILES
    for resource in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())
]
PODS = [each["spec"]["template"] for each in RESOURCES if "template" in each["spec"]]
OWN_PODS = [pod for pod in PODS if pod["spec"]["containers"][0]["image"] == "tokenplane"]
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
SERVICES = {
    each["metadata"]["name"]: each["spec"] for each in RESOURCES if each["kind"] == "Service"
}
NEEDED_SECRETS = {
    "serve": {"config", "engine_secret", "admin_secret", "store"},
    "facade": {"config", "admin_secret"},
    "attach": {"engine_secret"},
}


def configuration(words, environment):
    config = Configuration.load(COMMANDS[words[0]], words[1:], environment)
    for group in config.command.groups:
        config.get(group.struct)
    return config


def expanded(text):
    return text.replace("$(STORE_PASSWORD)", "some-value")


def container_of(pod):
    (container,) = pod["spec"]["containers"]
    environment = {
        each["name"]: expanded(each.get("value", "some-value"))
        for each in container["env"]
        if each["name"].startswith("TOKENPLANE_")
    }
    words = [x.replace("/etc/tokenplane", str(DEPLOY / "kubernetes")) for x in container["args"]]
    config = configuration(words, environment)
    assert {name.removeprefix("TOKENPLANE_").lower() for name in environment} <= set(config.given)
    return container, config


@pytest.mark.parametrize("version", ["1.29", latest_version()])
def test_the_manifests_fit_the_schema(version):
    assert {path.name for path in (DEPLOY / "kubernetes").iterdir()} == {
        *FILES,
        *("kustomization.yaml", "tokenplane.toml", "keda.yaml", "service-monitor.yaml"),
    }
    for resource in RESOURCES:
        kubernetes_validate.validate(resource, version, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(RESOURCES[0] | {"spek": {}}, version, strict=True)


@pytest.mark.parametrize("pod", OWN_PODS, ids=lambda pod: pod["metadata"]["labels"]["app"])
def test_each_pod_runs_a_real_command_line(pod):
    container, config = container_of(pod)
    settings = config.redacted()
    assert NEEDED_SECRETS[config.command.name] <= config.given.keys()
    assert pod["spec"]["enableServiceLinks"] is False
    assert pod["spec"]["terminationGracePeriodSeconds"] > settings["timeout_graceful_shutdown"]
    for port in container.get("ports", ()):
        assert (
            port["containerPort"] == settings[{"http": "port", "grpc": "grpc_port"}[port["name"]]]
        )
    for address in settings.get("control_plane", ()):
        host, port = address.split(":")
        assert (SERVICES[host]["clusterIP"], SERVICES[host]["publishNotReadyAddresses"]) == (
            "None",
            True,
        )
        assert {"name": "grpc", "port": int(port), "targetPort": "grpc"} in SERVICES[host]["ports"]
    mounts = {each["mountPath"]: each for each in container["volumeMounts"]}
    if "config" in config.given:
        assert "subPath" not in mounts["/etc/tokenplane"]
    if path := settings.get("ready_file"):
        assert path in container["readinessProbe"]["exec"]["command"]
        assert path.rpartition("/")[0] in mounts
    docs = (ROOT / "docs" / "guides" / "kubernetes.md").read_text()
    for secret in re.findall(r"'secretKeyRef': {'name': 'tokenplane', 'key': '(.*?)'", str(pod)):
        assert f"--from-literal={secret}=" in docs


def test_each_service_selects_a_pod():
    for service in SERVICES.values():
        assert service["selector"] in [pod["metadata"]["labels"] for pod in PODS]


def extra(name):
    return yaml.safe_load((DEPLOY / "kubernetes" / name).read_text())["spec"]


def test_keda_and_the_service_monitor_point_at_what_is_there():
    by_name = {(each["kind"], each["metadata"]["name"]): each for each in RESOURCES}
    target, monitor = extra("keda.yaml")["scaleTargetRef"], extra("service-monitor.yaml")
    assert by_name[target["kind"], target["name"]]["apiVersion"] == target["apiVersion"]
    service = by_name["Service", "tokenplane-control-plane"]
    assert monitor["selector"]["matchLabels"] == service["metadata"]["labels"]
    assert monitor["endpoints"][0]["port"] in [port["name"] for port in service["spec"]["ports"]]


def test_the_dockerfile_copies_what_exists_and_runs_a_real_command_line():
    text = (DEPLOY / "Dockerfile").read_text()
    copied = {path for line in re.findall(r"(?m)^COPY (?!--)(.*) ", text) for path in line.split()}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / path).exists() for path in copied)
    settings = configuration(json.loads(re.search(r"(?m)^CMD (.*)", text)[1]), {}).redacted()
    assert f"EXPOSE {settings['port']} {settings['grpc_port']}" in text


@pytest.mark.parametrize("name", [x for x in COMPOSE if COMPOSE[x]["image"] == "tokenplane"])
def test_each_compose_service_runs_a_real_command_line(name):
    environment = dict.fromkeys(COMPOSE[name]["environment"], "some-value")
    config = configuration(COMPOSE[name].get("command", ["serve"]), environment)
    assert {each.removeprefix("TOKENPLANE_").lower() for each in environment} <= set(config.given)
    assert config.redacted()["timeout_graceful_shutdown"] < int(
        COMPOSE[name]["stop_grace_period"].removesuffix("s")
    )


def test_the_vllm_examples_have_the_tested_parsers_of_their_model():
    (vllm,) = (x for pod in PODS for x in pod["spec"].get("initContainers", ()))
    reasoning, tools = FAMILIES["qwen3"].vllm
    parsers = {f"--reasoning-parser={reasoning}", f"--tool-call-parser={tools}"}
    for words in (vllm["args"], COMPOSE["vllm"]["command"]):
        assert {"Qwen/Qwen3-8B", "--enable-auto-tool-choice", *parsers} <= set(words)


async def start_valkey(processes):
    """Run the Valkey pod's command line, and return the control planes' URL for it."""
    containers = {x["name"]: x for pod in PODS for x in pod["spec"]["containers"]}
    valkey, port = containers["valkey"], free_port()
    flags = [expanded(each).replace("/data", str(processes.folder)) for each in valkey["args"]]
    server = processes.start(
        program(*valkey["command"]), *flags, "--bind", "127.0.0.1", "--port", port
    )
    await server.says("Ready to accept connections")
    variables = {each["name"]: each for each in containers["control-plane"]["env"]}
    url = expanded(variables["TOKENPLANE_STORE"]["value"])
    address = f"tokenplane-valkey:{SERVICES['tokenplane-valkey']['ports'][0]['port']}"
    assert address in url
    return url.replace(address, f"127.0.0.1:{port}")


async def test_probes_and_grafana_name_what_the_product_serves(processes):
    config = DEPLOY / "kubernetes" / "tokenplane.toml"
    served = Served(processes, "--config", config, "--store", await start_valkey(processes))
    await served.has()
    assert "tokenplane_store_up 1.0" in await served.text("/metrics")
    for path in re.findall(r"'httpGet': {'path': '(.*?)'", str(PODS)):
        await served.text(path, secret="")
    (trigger,) = extra("keda.yaml")["triggers"]
    series = re.fullmatch(r"sum\((.*)\)", trigger["metadata"]["query"])[1]
    assert f"{series} 0.0" in await served.text("/metrics")

    served.simulated("one")
    await served.has("one")
    await served.rest("chat", chat(model="simulated", sampling={"maxTokens": 1}), secret=CLIENT_KEY)
    scrape = await served.text("/metrics")
    labels = {each.name: {"job", "instance", *each.labels} for each in samples(scrape)}
    # The simulated engine does not report every figure, but each has its TYPE line.
    names = set(re.findall(r"(?m)^# TYPE (\w+)", scrape))
    labels |= dict.fromkeys(names - labels.keys(), labels["tokenplane_engine_leases"])
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    for target in (target for panel in panels for target in panel["targets"]):
        query = target["expr"]
        used = re.findall(r'(\w+)[=!]~?"', query) + re.findall(r"{{(\w+)}}", target["legendFormat"])
        used += [name for by in re.findall(r"by \((.*?)\)", query) for name in by.split(", ")]
        metrics = re.findall(r"(\w+){", query)
        assert metrics and all(set(used) <= labels[name] for name in metrics), query
