"""`tokenplane events`: prints the fleet's recent events, and follows new ones."""

import asyncio
import sys
from collections.abc import Iterable

from data_plane.contract.failure import Failure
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
            print(printable(f"{local_time(event.time)}  {event.description}"), flush=True)
