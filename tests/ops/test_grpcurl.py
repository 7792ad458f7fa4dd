"""Real grpcurl, with no proto file: all that it knows comes from reflection."""

import asyncio
import json
import re
import subprocess

import pytest

from data_plane.simulated.text import answer_text
from tests.harness.processes import program
from tests.harness.waiting import PATIENCE, until
from tests.ops.served import ADMIN_SECRET, CLIENT_KEY, Served, chat
from tokenplane.v1 import admin_pb2


class Grpcurl:
    def __init__(self, served):
        self.served = served
        self.called = set()

    def command(self, *words, body=None, secret="", flags=()):
        flags += ("-H", f"authorization: Bearer {secret}") if secret else ()
        flags += ("-d", json.dumps(body)) if body else ()
        return [program("grpcurl"), "-plaintext", *flags, self.served.address, *words]

    def run(self, *words, **options):
        done = subprocess.run(
            self.command(*words, **options),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=PATIENCE,
        )
        return done.stdout

    def admin_text(self, method, **body):
        self.called.add(method)
        return self.run(f"tokenplane.v1.AdminService/{method}", body=body, secret=ADMIN_SECRET)

    def admin(self, method, **body):
        text = self.admin_text(method, **body)
        assert text.startswith("{"), text
        reply = json.loads(text)
        assert reply["scope"] in ("SCOPE_REPLICA", "SCOPE_FLEET")
        return reply

    def states(self):
        return [engine["state"] for engine in self.admin("ListEngines")["engines"]]


def messages(text):
    return json.loads("[" + re.sub(r"(?m)^}\n{", "},{", text) + "]")


@pytest.fixture(scope="module")
def grpcurl(shared_processes):
    served = Served(shared_processes)
    served.simulated("one", "--step-time", 0.005)
    asyncio.run(served.has("one"))
    return Grpcurl(served)


def test_it_lists_and_describes_the_services(grpcurl):
    ours = {f"tokenplane.v1.{name}Service" for name in ("Admin", "Engine", "Inference")}
    assert {*ours, "grpc.health.v1.Health"} <= set(grpcurl.run("list").split())
    assert 'get: "/api/v1/engines"' in grpcurl.run("describe", "tokenplane.v1.AdminService")


def test_it_checks_health(grpcurl):
    assert json.loads(grpcurl.run("grpc.health.v1.Health/Check")) == {"status": "SERVING"}


def test_it_streams_a_chat(grpcurl):
    method, body = "tokenplane.v1.InferenceService/StreamChat", chat(sampling={"max_tokens": 5})
    outputs = messages(grpcurl.run(method, body=body, secret=CLIENT_KEY))
    texts = [choice.get("text", "") for each in outputs for choice in each.get("choices", ())]
    assert "".join(texts) == answer_text("Hello", 5)
    assert outputs[0]["origin"]["engine"] == "one"
    assert outputs[-1]["usage"]["completion_tokens"] == 5


def test_it_shows_an_errors_details(grpcurl):
    body = chat(model="absent", sampling={"n": 1_000_000})
    text = grpcurl.run("tokenplane.v1.InferenceService/Chat", body=body, secret=CLIENT_KEY)
    assert "InvalidArgument" in text and "REASON_INVALID_REQUEST" in text
    text = grpcurl.run("tokenplane.v1.AdminService/ListEngines", secret=CLIENT_KEY)
    assert "Unauthenticated" in text


async def test_it_calls_every_admin_rpc(grpcurl):
    admin, succeeded = grpcurl.admin, [{"engine": "one"}]
    processes = grpcurl.served.processes
    watch = grpcurl.command("tokenplane.v1.AdminService/WatchEngines", secret=ADMIN_SECRET)
    watching = processes.start(*watch)
    await watching.says('"state": "ready"')
    assert admin("DrainEngine", name="one", wait=True)["engine"]["state"] == "drained"
    await watching.says('"state": "drained"')
    watching.kill()
    grpcurl.called.add("WatchEngines")
    assert admin("CheckEngines")["outcomes"] == succeeded
    assert "drained" in admin("ExplainRoute", request={"chat": chat()})["candidates"][0]["excluded"]
    assert admin("ResumeEngine", name="one")["engine"]["state"] == "ready"
    assert admin("ExplainRoute", request={"chat": chat()})["engine"] == "one"

    asking = processes.start(
        *grpcurl.command(
            "tokenplane.v1.InferenceService/StreamChat",
            body=chat(sampling={"max_tokens": 100_000}),
            secret=CLIENT_KEY,
            flags=("-H", "x-request-id: long"),
        )
    )
    await asking.says("choices")
    (request,) = admin("ListRequests")["requests"]
    assert (request["request_id"], request["engines"]) == ("long", ["one"])
    assert admin("CancelRequest", request_id="long")["cancelled"] == 1
    await asking.says("Code: Canceled")

    assert admin("PauseModel")["outcomes"] == succeeded
    assert grpcurl.states() == ["paused"]
    assert admin("ResumeModel", weights_version="v2")["outcomes"] == succeeded
    assert admin("ListEngines")["engines"][0]["profile"]["weights_version"] == "v2"
    assert admin("ClearWeights", name="one")["outcomes"] == succeeded
    assert grpcurl.states() == ["weights out"]
    assert admin("UpdateWeights", weights_version="v3")["outcomes"] == succeeded
    await until(lambda: grpcurl.states() == ["ready"])
    (loading,) = admin("LoadAdapter", name="a", source="/adapters/a")["outcomes"]
    assert "cannot load adapters" in loading["error"]["message"]
    assert "no engine has an adapter" in grpcurl.admin_text("UnloadAdapter", name="a")
    assert "not_cleared" not in admin("ResetScheduler")

    assert "requests" not in admin("ListPoison")
    assert "no poison request" in grpcurl.admin_text("ClearPoison", hashes=["0"])

    admin("UpdateConfig", settings={"policy": "round_robin"})
    settings = admin("GetConfig")["settings"]
    assert settings["policy"] == '"round_robin"'
    assert ADMIN_SECRET not in settings["admin_secret"]
    assert "tokenplane_engines 1.0" in admin("GetMetrics")["text"]
    assert "FastDeploy" in grpcurl.admin_text("ConfigureShards", shards={"load_shards_num": 2})
    assert "--allow-register" in grpcurl.admin_text("RegisterEngine", registration_json="{}")

    for method, body, part in (
        ("AddUpstream", {"url": "http://127.0.0.1:1"}, "--allow-register"),
        ("RemoveUpstream", {"url": "one"}, "--allow-register"),
        ("GetFleet", {}, '"ready_engines": 1'),
        ("GetReplica", {}, grpcurl.served.address),
        ("GetRequest", {"request_id": "long"}, '"outcome": "cancelled"'),
        ("GetHistory", {"span": "600s"}, '"p50"'),
        ("GetUsage", {}, '"team": "key1"'),
        ("ListEvents", {}, "EVENT_KIND_ENGINE_DRAINED"),
        ("ListTimelines", {"filter": 2}, '"request_id": "long"'),
        ("CreateKey", {"name": "ann"}, '"key": "tp-'),
        ("ExpireKey", {"name": "ann", "expire_time": "2099-01-01T00:00:00Z"}, "{}"),
        ("ListKeys", {}, "2099-01-01"),
        ("RevokeKey", {"name": "nobody"}, "Code: NotFound"),
    ):
        assert part in grpcurl.admin_text(method, **body)
    watch = grpcurl.command("tokenplane.v1.AdminService/WatchEvents", secret=ADMIN_SECRET)
    await processes.start(*watch).says("EVENT_KIND_CONFIG_CHANGED")
    grpcurl.called.add("WatchEvents")

    service = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]
    assert grpcurl.called == set(service.methods_by_name)
