"""The metrics reference, from the collectors of a control plane."""

import asyncio
from random import Random

from control_plane.observe.settings import TelemetrySettings
from control_plane.observe.telemetry import Telemetry
from control_plane.plane import ControlPlane
from control_plane.routing.settings import RoutingSettings
from control_plane.settings import ControlSettings
from control_plane.simulator.clock import VirtualClock
from control_plane.store.backends.memory import MemoryBackend
from control_plane.store.store import Store
from data_plane.runtime.budget import Budget
from data_plane.runtime.log_stream import LogStream
from data_plane.runtime.settings import ProcessSettings
from scripts.reference.markdown import table


def generate() -> str:
    rows = sorted(asyncio.run(_rows()))
    return "\n" + table(("Metric", "Type", "Labels", "Meaning"), rows)


async def _rows() -> list[tuple[str, str, str, str]]:
    """Read the metric families, since a scrape does not show the labels of one without samples."""
    plane = ControlPlane(ControlSettings(), RoutingSettings(), VirtualClock(), Random())
    budget = Budget(ProcessSettings())
    telemetry = Telemetry(plane, TelemetrySettings(), LogStream(), budget, json_log=False)
    telemetry.watch_store(Store(MemoryBackend()))
    return [
        (
            f"`{family.name}{'_total' if family.type == 'counter' else ''}`",
            family.type,
            ", ".join(vars(family)["_labelnames"]),
            family.documentation,
        )
        for family in telemetry._metrics._registry.collect()
        if not family.name.startswith(("process_", "tokenplane_process_"))
    ]
