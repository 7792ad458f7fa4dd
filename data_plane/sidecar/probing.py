"""What an engine does not say of itself, and has to be tried once, when the sidecar meets it."""

import asyncio
import contextlib

from data_plane.contract.failure import Failure
from data_plane.sidecar.dialects.openai import Dialect, own_name
from data_plane.sidecar.resuming.markup import calls_stand_alone
from tokenplane.v1.profile_pb2 import REACH_BETWEEN_CALLS, REACH_REASONING


async def find_out_more(dialect: Dialect) -> bool:
    """Extend the dialect's reach if it can be, and say whether the engine may store responses."""
    seconds = dialect.upstream.settings.probe_timeout
    first, *others = [each for each in dialect.models if not each.parent] or dialect.models
    # Several models have several templates, and asking about a cold one would load it.
    if dialect.reach == REACH_REASONING and not (others or first.cold):
        with contextlib.suppress(Failure, TimeoutError):
            if await asyncio.wait_for(calls_stand_alone(dialect, own_name(first)), seconds):
                dialect.reach = REACH_BETWEEN_CALLS
    try:
        return await asyncio.wait_for(dialect.stores_responses(own_name(first)), seconds)
    except (Failure, TimeoutError):
        return True
