"""Where the two legs of a concurrent hand-off meet."""

import asyncio

from tests.sidecar.mocks.openai import Refusal


class Rooms:
    """Where two legs meet. "Room" is SGLang's term, as in `bootstrap_room`."""

    def __init__(self):
        self.met = []
        self._rooms = {}

    async def meet(self, room, role, body):
        """Wait for the other leg. It must bring the same body, and a room works once."""
        bodies, full = self._rooms.setdefault(room, ({}, asyncio.Event()))
        if role in bodies:
            raise Refusal(500, f"room {room} is in use")
        bodies[role] = body
        if len(bodies) == 2 and bodies["prefill"] == bodies["decode"]:
            self.met.append(room)
            full.set()
        await full.wait()
