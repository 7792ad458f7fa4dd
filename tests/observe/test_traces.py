"""Traces, as an OTLP collector on loopback receives them."""

import asyncio
import contextlib
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from control_plane.observe.settings import TelemetrySettings
from control_plane.observe.telemetry import Telemetry
from data_plane.contract.failure import StartupError
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from tests.harness.fleet import Fleet
from tests.ops.scripted import Scripted, ask
from tests.ops.served import CLIENT_KEY, Served, chat

TRACE, CALLER = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
SAMPLED, UNSAMPLED = (("traceparent", f"00-{TRACE}-{CALLER}-{flags}") for flags in ("01", "00"))


@pytest.fixture
async def collector():
    async def export(request):
        for resource in ExportTraceServiceRequest.FromString(await request.read()).resource_spans:
            server.resource = attributes(resource.resource)
            server.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")

    app = web.Application()
    app.router.add_post("/v1/traces", export)
    async with TestServer(app, host="127.0.0.1") as server:
        server.spans, server.address = [], f"http://127.0.0.1:{server.port}"
        yield server


@contextlib.asynccontextmanager
async def traced(collector, **settings):
    """A fleet whose spans are all with the collector once the block has ended."""
    async with Fleet(retry_delay=0.001) as fleet:
        settings = TelemetrySettings(otlp_endpoint=collector.address, **settings)
        telemetry = Telemetry(
            fleet.plane, settings, LogStream(), Budget(fleet.process), json_log=False
        )
        yield fleet
    await asyncio.to_thread(telemetry.close)


def attributes(span):
    return {each.key: each.value.ListFields()[0][1] for each in span.attributes}


def traceparent(span):
    return f"00-{span.trace_id.hex()}-{span.span_id.hex()}-01"


async def test_the_callers_trace_goes_through_each_attempt_to_the_engine(collector):
    engine = Scripted()
    async with traced(collector) as fleet:
        for name in ("one", "two"):
            await fleet.add(engine, name=name)
        await ask(fleet, "fail once at 1", metadata=[SAMPLED, ("tracestate", "a=b")])
    failed, resumed, request = collector.spans
    assert (request.name, request.parent_span_id.hex()) == ("chat", CALLER)
    assert {(span.trace_id.hex(), span.trace_state) for span in collector.spans} == {(TRACE, "a=b")}
    assert failed.parent_span_id == resumed.parent_span_id == request.span_id
    assert engine.traceparents == [traceparent(failed), traceparent(resumed)]
    assert [span.status.message for span in collector.spans] == ["engine_failed", "", ""]
    assert attributes(resumed)["tokenplane.try"] == 2
    assert attributes(failed)["error.type"] == "engine_failed"
    assert attributes(request)["gen_ai.operation.name"] == "chat"
    assert attributes(request)["gen_ai.provider.name"] == collector.resource["service.name"]
    assert attributes(request)["tokenplane.resumptions"] == 1
    assert attributes(request)["gen_ai.usage.output_tokens"] == 3


async def test_each_leg_has_its_span(collector):
    engines = {"prefill": Scripted(), "decode": Scripted()}
    async with traced(collector) as fleet:
        for role, engine in engines.items():
            await fleet.add(engine, name=role, role=role)
        await ask(fleet, metadata=[SAMPLED])
    spans = {span.name: span for span in collector.spans}
    for role, engine in engines.items():
        assert spans[role].parent_span_id == spans["chat"].span_id
        assert engine.traceparents == [traceparent(spans[role])]
    assert attributes(spans["decode"])["tokenplane.kv_bytes"] == 1000


async def test_the_callers_sampling_wins_and_no_span_holds_the_prompt(collector):
    engine = Scripted()
    async with traced(collector, trace_sample_ratio=0) as fleet:
        await fleet.add(engine, name="one")
        for metadata in ([], [("traceparent", "garbage")], [UNSAMPLED], [SAMPLED]):
            await ask(fleet, "refuse my private words", metadata=metadata)
    assert [span.name for span in collector.spans] == ["attempt", "chat"]
    assert [TRACE in each for each in engine.traceparents] == [False, False, True, True]
    assert "private" not in str(collector.spans)


async def test_a_real_process_takes_the_standard_variable_and_sends_before_it_exits(
    collector, processes
):
    served = Served(processes, env={"OTEL_EXPORTER_OTLP_ENDPOINT": collector.address})
    served.simulated("one")
    await served.has("one")
    body = chat(max_tokens=1)
    await served.text("/v1/chat/completions", body, secret=CLIENT_KEY, headers=dict([SAMPLED]))
    served.process.terminate()
    assert await served.process.exited() == 0
    assert [span.trace_id.hex() for span in collector.spans] == [TRACE, TRACE]


async def test_a_bad_endpoint_or_a_missing_extra_is_named(monkeypatch):
    async with Fleet() as fleet:

        def start(endpoint):
            Telemetry(
                fleet.plane,
                TelemetrySettings(otlp_endpoint=endpoint),
                LogStream(),
                Budget(fleet.process),
                json_log=False,
            )

        with pytest.raises(StartupError, match="must be a URL"):
            start("localhost:4318")
        with pytest.raises(StartupError, match="OTEL_EXPORTER_OTLP_HEADERS"):
            start("http://user:password@localhost:4318")
        monkeypatch.setitem(sys.modules, "control_plane.observe.traces", None)
        with pytest.raises(StartupError, match=r"tokenplane\[tracing\]"):
            start("http://localhost:4318")


@pytest.mark.parametrize(
    ("variable", "value", "service"),
    [
        ("OTEL_TRACES_SAMPLER", "always_off", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_SDK_DISABLED", "true", None),
        ("OTEL_RESOURCE_ATTRIBUTES", "a=b,service.name=mine", "mine"),
        ("OTEL_SERVICE_NAME", "mine", "mine"),
    ],
)
async def test_the_standard_variables_are_honoured(
    collector, monkeypatch, variable, value, service
):
    monkeypatch.setenv(variable, value)
    async with traced(collector) as fleet:
        await fleet.add(Scripted())
        await ask(fleet, "hello")
    assert (collector.resource["service.name"] if collector.spans else None) == service
