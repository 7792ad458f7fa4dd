"""OpenTelemetry tracing: a span per request, with a child span per attempt or leg."""

import os

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from control_plane.admission.forms import genai_operation_of
from control_plane.jobs.observer import Observer
from control_plane.jobs.records import AttemptRecord, JobRecord
from control_plane.observe.settings import TelemetrySettings
from data_plane.contract.failure import Failure, StartupError
from tokenplane.v1.error_pb2 import REASON_BUSY, REASON_CANCELLED, REASON_PREEMPTED
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL

_LEGS = {ROLE_PREFILL: "prefill", ROLE_DECODE: "decode"}
_TRACES_PATH = "/v1/traces"


class Traces(Observer):
    def __init__(self, settings: TelemetrySettings) -> None:
        exporter = OTLPSpanExporter(_url(settings.otlp_endpoint))
        # With no sampler, the OpenTelemetry SDK builds one from OTEL_TRACES_SAMPLER. A
        # --trace-sample-ratio below 1 takes precedence.
        uses_flag = settings.trace_sample_ratio < 1 or not os.environ.get("OTEL_TRACES_SAMPLER")
        sampler = ParentBasedTraceIdRatio(settings.trace_sample_ratio) if uses_flag else None
        name = OTELResourceDetector().detect().attributes.get(SERVICE_NAME) or "tokenplane"
        resource = Resource.create({SERVICE_NAME: name})
        self._provider = TracerProvider(sampler, resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tokenplane")
        self._propagator = TraceContextTextMapPropagator()
        self._open: dict[JobRecord | AttemptRecord, Span] = {}

    def admitted(self, job: JobRecord) -> None:
        request = job.request
        headers = {"traceparent": request.traceparent, "tracestate": request.tracestate}
        self._open[job] = self._tracer.start_span(
            job.facts.form or "request",
            self._propagator.extract(headers),
            SpanKind.SERVER,
            {
                "tokenplane.request_id": request.request_id,
                "tokenplane.caller": job.caller.name,
                "gen_ai.operation.name": genai_operation_of(request),
                "gen_ai.provider.name": "tokenplane",
            },
        )

    def attempt_started(self, attempt: AttemptRecord) -> None:
        span = self._open[attempt] = self._tracer.start_span(
            _LEGS.get(attempt.lease.role, "attempt"),
            set_span_in_context(self._open[attempt.job]),
            SpanKind.CLIENT,
            {
                "tokenplane.engine": attempt.engine.name,
                "tokenplane.try": attempt.job.tries,
                "gen_ai.operation.name": genai_operation_of(attempt.job.request),
                "gen_ai.provider.name": attempt.engine.profile.kind or "tokenplane",
            },
        )
        headers: dict[str, str] = {}
        self._propagator.inject(headers, set_span_in_context(span))
        attempt.traceparent = headers.get("traceparent", "")

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        span = self._open.pop(attempt)
        if attempt.ending is not None and attempt.lease.role == ROLE_DECODE:
            span.set_attribute("tokenplane.kv_bytes", attempt.ending.kv_bytes)
            span.set_attribute("tokenplane.kv_failed", attempt.ending.kv_failed)
        _end(span, failure)

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        span = self._open.pop(job)
        span.set_attribute("tokenplane.resumptions", job.resumptions)
        if job.model:
            span.set_attribute("gen_ai.request.model", job.model)
        if job.usage is not None:
            span.set_attribute("gen_ai.usage.input_tokens", job.usage.prompt_tokens)
            span.set_attribute("gen_ai.usage.output_tokens", job.usage.completion_tokens)
        for name, at in (("queue", job.launched_at), ("first_token", job.first_token_at)):
            if at is not None:
                span.set_attribute(f"tokenplane.{name}_seconds", at - job.arrived_at)
        _end(span, failure)

    def close(self) -> None:
        self._provider.shutdown()


def _end(span: Span, failure: Failure | None) -> None:
    # Only the reason is recorded: the message may quote the prompt.
    span.set_attribute("tokenplane.outcome", failure.label if failure else "ok")
    if failure and failure.reason not in (REASON_BUSY, REASON_CANCELLED, REASON_PREEMPTED):
        span.set_status(StatusCode.ERROR, failure.label)
        span.set_attribute("error.type", failure.label)
    span.end()


def _url(endpoint: str) -> str | None:
    """The traces URL. With None, the exporter reads the OTEL_EXPORTER_OTLP_* variables."""
    if not endpoint:
        return None
    if not endpoint.startswith(("http://", "https://")):
        raise StartupError("--otlp-endpoint must be a URL, such as http://localhost:4318")
    if "@" in endpoint.split("/")[2]:
        raise StartupError("give the collector's password in OTEL_EXPORTER_OTLP_HEADERS instead")
    return endpoint.rstrip("/").removesuffix(_TRACES_PATH) + _TRACES_PATH
