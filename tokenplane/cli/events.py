"""`tokenplane events`: prints the fleet's recent events, and follows new ones."""

import asyncio
import sys
from collections.abc import Iterable

from data_plane.contract.failure import Failure
from data_plane.contract.wording import counted
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json, warn_of_missed
from tokenplane.cli.tables import local_time
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import EventsSettings, OutputSettings
from tokenplane.v1 import history_pb2 as pb
from tokenplane.v1.error_pb2 import REASON_SHUTTING_DOWN, REASON_UNAVAILABLE

_RECONNECT_SECONDS = 1.0


async def events(config: Configuration, admin: Admin) -> None:
    settings, as_json = config.get(EventsSettings), config.get(OutputSettings).json
    if not settings.follow:
        listed = await admin.call(admin.stub.ListEvents, pb.ListEventsRequest(limit=settings.last))
        _print(listed.events, as_json)
        return
    # Each reconnect replays past events, so those up to `shown_until` are skipped.
    shown_until, is_disconnected = 0, False
    while True:
        since, missed = shown_until, set[str]()
        try:
            async for reply in admin.watch(
                admin.stub.WatchEvents, pb.WatchEventsRequest(limit=settings.last)
            ):
                warn_of_missed(each for each in reply.missed if each.replica not in missed)
                missed, is_disconnected = {each.replica for each in reply.missed}, False
                _print((x for x in reply.events if x.time.ToNanoseconds() > since), as_json)
                shown_until = max([shown_until, *(x.time.ToNanoseconds() for x in reply.events)])
        except Failure as failure:
            if failure.reason not in (REASON_UNAVAILABLE, REASON_SHUTTING_DOWN):
                raise
            if not is_disconnected:
                print(f"tokenplane: {admin.address} is unreachable; retrying", file=sys.stderr)
            is_disconnected = True
        await asyncio.sleep(_RECONNECT_SECONDS)


def _print(listed: Iterable[pb.FleetEvent], as_json: bool) -> None:
    for event in listed:
        if as_json:
            print_json(event)
        else:
            print(printable(f"{local_time(event.time)}  {describe_event(event)}"), flush=True)


def describe_event(event: pb.FleetEvent) -> str:
    engine, count = event.engine, event.count
    description = {
        pb.EVENT_KIND_ENGINE_JOINED: f"{engine} joined with {event.model or 'no model'}",
        pb.EVENT_KIND_ENGINE_LOST: f"{engine} was lost with {counted(count, 'request')} running",
        pb.EVENT_KIND_ENGINE_LEFT: f"{engine} left",
        pb.EVENT_KIND_ENGINE_TRIPPED: f"{engine} tripped",
        pb.EVENT_KIND_ENGINE_UNHEALTHY: f"{engine} is unhealthy",
        pb.EVENT_KIND_ENGINE_DRAINED: f"{engine} was drained",
        pb.EVENT_KIND_ENGINE_PAUSED: f"{engine} is paused",
        pb.EVENT_KIND_ENGINE_RELOADED: f"{engine} was reloaded",
        pb.EVENT_KIND_ENGINE_READY: f"{engine} is ready again",
        pb.EVENT_KIND_ANSWERS_RESUMED: (
            f"resumed {counted(count, 'answer')} of {engine or event.model}"
        ),
        pb.EVENT_KIND_POISON: f"a request to {event.model} was marked as poison",
        pb.EVENT_KIND_CONFIG_CHANGED: "new settings",
        pb.EVENT_KIND_CONFIG_REFUSED: "new settings were not applied",
    }.get(event.kind, engine)
    return f"{description}: {event.cause}" if event.cause else description
