"""Attaches the metrics, the request log and tracing to a control plane as observers."""

from __future__ import annotations

import logging
import os
from typing import TYPE_CHECKING

from control_plane.observe.fleet_metrics import FleetMetrics
from control_plane.observe.metrics import Metrics
from control_plane.observe.request_log import RequestLog
from control_plane.observe.settings import TelemetrySettings
from control_plane.observe.translation import TranslationReport
from control_plane.plane import ControlPlane
from data_plane.contract.failure import StartupError
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream

if TYPE_CHECKING:
    from control_plane.observe.traces import Traces
    from control_plane.store.store import Store

log = logging.getLogger("tokenplane.telemetry")

_ENDPOINT_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


class Telemetry:
    def __init__(
        self,
        plane: ControlPlane,
        settings: TelemetrySettings,
        stream: LogStream,
        budget: Budget,
        *,
        json_log: bool,
    ) -> None:
        self._traces = _traces(settings)
        self._metrics = Metrics(plane, stream, budget)
        self._fleet = FleetMetrics(plane)
        self._metrics.register(self._fleet)
        self._log = RequestLog(plane, stream, as_json=json_log)
        self._metrics.register(translation := TranslationReport())
        plane.observers.append(self._metrics)
        plane.observers.append(translation)
        if settings.request_log:
            plane.observers.append(self._log)
        if self._traces:
            plane.observers.append(self._traces)

    def watch_store(self, store: Store) -> None:
        self._fleet.store = store

    def metrics(self) -> str:
        return self._metrics.text()

    def close(self) -> None:
        """Flush the remaining log lines and spans. Call this after the control plane closes."""
        self._log.close()
        if self._traces:
            self._traces.close()


def _traces(settings: TelemetrySettings) -> Traces | None:
    if not (settings.otlp_endpoint or any(map(os.environ.get, _ENDPOINT_VARIABLES))):
        return None
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true"
    if is_disabled or os.environ.get("OTEL_TRACES_EXPORTER", "").strip().lower() == "none":
        return None
    try:
        from control_plane.observe.traces import Traces
    except ImportError:
        advice = "traces need the extra `tracing`: install tokenplane[tracing]"
        if settings.otlp_endpoint:
            raise StartupError(advice) from None
        # Only warn: the OTEL_* variables may be set for every program on the host.
        log.warning(advice)
        return None
    return Traces(settings)
