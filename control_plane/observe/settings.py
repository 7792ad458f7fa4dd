"""Settings of the request log and of traces."""

from typing import Annotated

from msgspec import Meta, Struct


class TelemetrySettings(Struct, frozen=True):
    """The request log and traces."""

    request_log: Annotated[bool, Meta(description="log a line for each request")] = True
    otlp_endpoint: Annotated[
        str,
        Meta(
            description="send traces to this OTLP/HTTP collector, such as http://localhost:4318 "
            "(default: $OTEL_EXPORTER_OTLP_ENDPOINT, else no traces)"
        ),
    ] = ""
    trace_sample_ratio: Annotated[
        float,
        Meta(ge=0, le=1, description="fraction of requests without a traceparent to trace"),
    ] = 1.0
