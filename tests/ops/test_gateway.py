"""grpc-gateway's conventions, against a gRPC server whose replies each test sets."""

import asyncio
import json
import re
import socket
from types import SimpleNamespace

import aiohttp
import grpc
import jsonschema
import pytest
import uvicorn
from fastapi import FastAPI
from google.api.annotations_pb2 import http
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.datastructures import QueryParams

from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.facade.gateway.binding import bindings
from data_plane.facade.gateway.routes import include_gateway
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from data_plane.wire.channels import open_channel
from tests.harness.waiting import until
from tokenplane.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE, REASON_UNAVAILABLE, REASON_UNKNOWN_MODEL
from tokenplane.v1.output_pb2 import Choice, Origin, Output

BODY_LIMIT = 200_000
BINDINGS = [
    binding
    for module in (inference_pb2, admin_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for binding in bindings(service)
]


class Servicer(inference_pb2_grpc.InferenceServiceServicer, admin_pb2_grpc.AdminServiceServicer):
    def __init__(self):
        self.calls = []
        self.outputs = [Output()]
        self.then = None

    async def _last(self, context):
        if self.then:
            await self.then(context)

    def _note(self, request, context):
        metadata = dict(context.invocation_metadata())
        call = SimpleNamespace(request=request, metadata=metadata, left=context.time_remaining())
        call.ended = False
        context.add_done_callback(lambda _: setattr(call, "ended", True))
        self.calls.append(call)

    async def Chat(self, request, context):
        self._note(request, context)
        await self._last(context)
        await context.send_initial_metadata((("x-request-id", "r1"), ("other", "o")))
        return self.outputs[0]

    async def StreamChat(self, request, context):
        self._note(request, context)
        for output in self.outputs:
            yield output
        await self._last(context)

    async def DrainEngine(self, request, context):
        self._note(request, context)
        return admin_pb2.DrainEngineResponse()

    async def ListRequests(self, request, context):
        self._note(request, context)
        return admin_pb2.ListRequestsResponse(requests=[{}])

    async def WatchEngines(self, request, context):
        self._note(request, context)
        yield admin_pb2.WatchEnginesResponse()
        await self._last(context)


async def forever(context):
    await asyncio.Event().wait()


@pytest.fixture
async def rest():
    rest = SimpleNamespace(
        servicer=Servicer(), stopping=asyncio.Event(), reachable=True, refusals=[]
    )
    server = grpc.aio.server()
    inference_pb2_grpc.add_InferenceServiceServicer_to_server(rest.servicer, server)
    admin_pb2_grpc.add_AdminServiceServicer_to_server(rest.servicer, server)
    opened = open_channel(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}", Access())
    await server.start()

    def channel():
        if not rest.reachable:
            raise Failure(REASON_UNAVAILABLE, "no control plane")
        return opened

    app = FastAPI()
    include_gateway(
        app,
        channel,
        BODY_LIMIT,
        budget=Budget(ProcessSettings()),
        forwarded=frozenset(),
        admit_client=bool,
        admit_admin=bool,
        refused=rest.refusals.append,
        stopping=rest.stopping,
    )
    rest.app = app
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        serving = asyncio.create_task(web.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        async with aiohttp.ClientSession(url) as rest.http:
            yield rest
        web.should_exit = True
        await serving
    await opened.close()
    await server.stop(0)


async def lines(reply):
    return [json.loads(line) for line in (await reply.text()).splitlines()]


async def test_proto3_json_goes_both_ways(rest):
    rest.servicer.outputs = [Output(origin=Origin(seed=2**63 - 1), raw=b"\xff", choices=[{}])]
    body = {"topLogprobs": 2, "cache_salt": "é", "sampling": {"seed": "9007199254740993"}}
    reply = await rest.http.post("/api/v1/chat", json=body)
    request = rest.servicer.calls[0].request
    assert (request.top_logprobs, request.cache_salt) == (2, "é")
    assert request.sampling.seed == 9007199254740993
    answer = await reply.json()
    assert answer["origin"]["seed"] == "9223372036854775807"
    assert answer["origin"]["weightsVersion"] == ""
    assert (answer["raw"], answer["usage"], answer["embeddings"]) == ("/w==", None, [])
    assert answer["choices"][0]["spelling"] is None
    assert "text" not in answer["choices"][0]
    assert json_format.ParseDict(answer, Output()) == rest.servicer.outputs[0]


async def test_the_path_wins_over_the_body_and_may_hold_anything(rest):
    await rest.http.post(
        "/api/v1/engines/a%2Fb%20%3Cc%3E:8001:drain", json={"name": "x", "wait": True}
    )
    await rest.http.post("/api/v1/engines/plain:drain")
    seen = [(call.request.name, call.request.wait) for call in rest.servicer.calls]
    assert seen == [("a/b <c>:8001", True), ("plain", False)]


async def test_the_query_fills_a_get(rest):
    await rest.http.get("/api/v1/requests?limit=7&unknown=1")
    assert rest.servicer.calls[0].request.limit == 7
    for written, milliseconds in (("1.5s", 1500), ("250ms", 250), ("2m", 120_000)):
        await (await rest.http.get(f"/api/v1/engines:watch?interval={written}&model=a/b")).read()
        request = rest.servicer.calls[-1].request
        assert (request.interval.ToMilliseconds(), request.model) == (milliseconds, "a/b")


async def test_bad_input_is_named_and_reaches_no_server(rest):
    for body, named in (
        (b"{", "JSON"),
        (b"[]", "JSON object"),
        (b'{"user": "\xff"}', "JSON"),
        (b'{"user": "\\ud800"}', "JSON"),
        (b'{"user":' + b"[" * 50_000, "JSON"),
        (b'{"max_tokens": 5}', "max_tokens"),
        (b'{"messages": 5}', "messages"),
        (b'{"messages": [5]}', "messages"),
        (b'{"sampling": "hot"}', "sampling"),
        (b'{"sampling": {"n": 1e99}}', "n field"),
        (b'{"sampling": {"temperature": 1' + b"0" * 400 + b"}}", "large"),
        (b'{"topLogprobs": "' + b"x" * 100_000 + b'"}', "topLogprobs"),
    ):
        reply = await rest.http.post("/api/v1/chat", data=body)
        error = await reply.json()
        assert (reply.status, error["code"]) == (400, 3), body[:50]
        assert named in error["message"] and len(error["message"]) < 500
    for path in ("requests?limit=-1", "requests?limit=many", "engines:watch?interval=soon"):
        assert (await rest.http.get(f"/api/v1/{path}")).status == 400
    for header in ({"grpc-timeout": "5"}, {"grpc-metadata-a-bin": "x"}):
        assert (await rest.http.post("/api/v1/chat", headers=header)).status == 400
    assert not rest.servicer.calls


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner),
    max_leaves=3,
)


def wrong_values(message):
    """Objects with one of the message's own keys, so that the parser gets as far as the value."""

    def value(field):
        inner = field.message_type
        if inner is None or not inner.fields or inner.full_name.startswith("google."):
            return JSON | st.sampled_from(["1e400s", "NaNs", "1.2.3s", "s", "=", 10**400])
        return JSON | wrong_values(inner) | wrong_values(inner).map(lambda one: [one])

    return st.sampled_from(list(message.fields)).flatmap(
        lambda field: st.fixed_dictionaries({field.json_name: value(field)})
    )


@settings(max_examples=150)
@given(st.data())
def test_any_json_gives_a_message_or_a_400(data):
    with_fields = [each for each in BINDINGS if each.has_body and each.method.input_type.fields]
    binding = data.draw(st.sampled_from(with_fields))
    body = json.dumps(data.draw(wrong_values(binding.method.input_type))).encode()
    try:
        message = binding.message({}, QueryParams(), body)
    except Failure as refusal:
        assert refusal.code == grpc.StatusCode.INVALID_ARGUMENT
    else:
        assert binding.method.input_type == message.DESCRIPTOR


async def test_a_body_over_the_limit_gets_413_with_or_without_a_length(rest):
    def body(size):
        return json.dumps({"user": "x" * (size - 12)}).encode()

    async def pieces():
        yield body(BODY_LIMIT + 1)

    assert (await rest.http.post("/api/v1/chat", data=body(BODY_LIMIT))).status == 200
    assert (await rest.http.post("/api/v1/chat", data=body(BODY_LIMIT + 1))).status == 413
    assert (await rest.http.post("/api/v1/chat", data=pieces())).status == 413
    assert len(rest.servicer.calls) == 1
    assert rest.refusals == [REASON_TOO_LARGE] * 2


async def test_each_code_has_its_status(rest):
    statuses = [499, 500, 400, 504, 404, 409, 403, 429, 400, 409, 400, 501, 500, 503, 500, 401]
    for code, status in zip(list(grpc.StatusCode)[1:], statuses, strict=True):
        rest.servicer.then = lambda context, code=code: context.abort(code, "why")
        reply = await rest.http.post("/api/v1/chat")
        assert reply.status == status
        assert await reply.json() == {"code": code.value[0], "message": "why", "details": []}


async def test_an_error_keeps_its_details(rest):
    rest.servicer.then = Failure(REASON_UNKNOWN_MODEL, "no modèl", "model").abort
    assert await (await rest.http.post("/api/v1/chat")).json() == {
        "code": 5,
        "message": "no modèl",
        "details": [
            {
                "@type": "type.googleapis.com/tokenplane.v1.ErrorDetail",
                "reason": "REASON_UNKNOWN_MODEL",
                "param": "model",
            }
        ],
    }


async def test_a_stream_is_lines_of_results_and_then_its_error(rest):
    rest.servicer.outputs = [Output(choices=[Choice(text=text)]) for text in ("a\n", "b")]
    rest.servicer.then = Failure(REASON_UNAVAILABLE, "gone").abort
    reply = await rest.http.post("/api/v1/chat:stream")
    *results, last = await lines(reply)
    assert reply.status == 200
    assert [line["result"]["choices"][0]["text"] for line in results] == ["a\n", "b"]
    assert (last["error"]["code"], last["error"]["message"]) == (14, "gone")

    rest.servicer.outputs = []
    reply = await rest.http.post("/api/v1/chat:stream")
    assert (reply.status, await lines(reply)) == (503, [last])


async def test_headers_become_metadata_and_back(rest):
    passed = {"authorization": "Bearer k", "x-request-id": "r", "traceparent": "t"}
    headers = passed | {"Grpc-Metadata-Team": "a", "Cookie": "c", "Grpc-Timeout": "2M"}
    reply = await rest.http.post("/api/v1/chat", headers=headers)
    call = rest.servicer.calls[0]
    del call.metadata["user-agent"]
    assert call.metadata == passed | {"team": "a"}
    assert 60 < call.left < 125
    assert reply.headers["x-request-id"] == reply.headers["grpc-metadata-x-request-id"] == "r1"
    assert reply.headers["grpc-metadata-other"] == "o"


async def test_a_deadline_gives_504(rest):
    rest.servicer.then = forever
    assert (await rest.http.post("/api/v1/chat", headers={"grpc-timeout": "50m"})).status == 504


@pytest.mark.parametrize(("path", "outputs"), [("chat", 1), ("chat:stream", 0), ("chat:stream", 1)])
async def test_a_client_that_leaves_cancels_a_silent_call(rest, path, outputs):
    rest.servicer.outputs, rest.servicer.then = [Output()] * outputs, forever
    read = []

    async def ask():
        async with rest.http.post(f"/api/v1/{path}") as reply:
            async for line in reply.content:
                read.append(line)

    asking = asyncio.create_task(ask())
    await until(lambda: rest.servicer.calls and len(read) == outputs * (path != "chat"))
    assert not rest.servicer.calls[0].ended
    asking.cancel()
    await until(lambda: rest.servicer.calls[0].ended)


async def test_stopping_ends_a_watch_but_not_an_answer(rest):
    go_on = asyncio.Event()
    rest.servicer.then = lambda _: go_on.wait()
    watch, answer = (
        await rest.http.get("/api/v1/engines:watch"),
        await rest.http.post("/api/v1/chat:stream"),
    )
    rest.stopping.set()
    assert (await lines(watch))[-1]["error"]["code"] == 14
    go_on.set()
    assert [list(line) for line in await lines(answer)] == [["result"]]


async def test_routing_errors_and_a_missing_control_plane(rest):
    rest.reachable = False
    for path, status, code in (("nothing", 404, 5), ("chat", 501, 12), ("engines", 503, 14)):
        reply = await rest.http.get(f"/api/v1/{path}")
        assert (reply.status, (await reply.json())["code"]) == (status, code)


async def test_the_openapi_page_describes_each_rule_and_real_replies(rest):
    page = rest.app.openapi()
    for binding in BINDINGS:
        operation = page["paths"][binding.template][binding.verb.lower()]
        assert ("requestBody" in operation) == binding.has_body
    for name in re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(page)):
        assert name in page["components"]["schemas"]

    rest.servicer.outputs = [Output(created=1, choices=[{"logprobs": [{"top": [{}]}]}])]
    for verb, path in (("post", "chat"), ("post", "chat:stream"), ("get", "requests")):
        content = page["paths"][f"/api/v1/{path}"][verb]["responses"]["200"]["content"]
        schema = content["application/json"]["schema"] | {"components": page["components"]}
        jsonschema.validate(await (await rest.http.request(verb, f"/api/v1/{path}")).json(), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"created": 1, "total": "1", "result": 1}, schema)


def test_the_protos_use_only_the_rules_that_the_gateway_knows():
    for binding in BINDINGS:
        rule = binding.method.GetOptions().Extensions[http]
        assert {field.name for field, _ in rule.ListFields()} <= {binding.verb.lower(), "body"}
        assert rule.body in ("", "*")
        assert binding.template.count("{") == len(binding.path_fields)


async def test_the_details_of_grpc_gateway(rest):
    async def seen(method, path, **options):
        async with rest.http.request(method, f"/api/v1/{path}", **options) as reply:
            assert reply.status == 200, await reply.text()

    await seen("POST", "chat", headers={"grpc-timeout": "0S", "x-request-id": "é"})
    for twice in ("requests?limit=1&limit=2", "engines?model=a&model=a"):
        reply = await rest.http.get(f"/api/v1/{twice}")
        assert (reply.status, "more than once" in await reply.text()) == (400, True)
    assert (await rest.http.get("/api/v1/usage?byKey=maybe")).status == 400
    [usage] = [each for each in BINDINGS if each.method.name == "GetUsage"]
    for text, value in (("true", True), ("false", False)):
        assert usage.message({}, QueryParams({"byKey": text}), b"").by_key is value
    [watch] = [
        each
        for each in bindings(admin_pb2.DESCRIPTOR.services_by_name["AdminService"])
        if each.method.name == "WatchEngines"
    ]
    for text, seconds in (("1m30s", 90), ("1.5h", 5400), ("2s500ms", 2.5), ("0", 0), ("7us", 7e-6)):
        message = watch.message({}, QueryParams({"interval": text}), b"")
        assert message.interval.ToNanoseconds() == round(seconds * 1e9)
