"""An engine that does what a test tells it to."""

import asyncio

from data_plane.apis.catalog import RELAY_PATHS
from data_plane.sdk.engine import Engine
from tokenplane.v1.profile_pb2 import Profile


async def greet(attempt):
    for token_id, text in enumerate(["Hel", "lo", " wörld"]):
        await attempt.send(text, token_id)
    attempt.finish()
    attempt.usage(4, 3)


async def stay_silent(attempt):
    await asyncio.Event().wait()


async def accept_and_stay_silent(attempt):
    attempt.accept()
    await asyncio.Event().wait()


class Scripted(Engine):
    def __init__(self, script=greet, **profile):
        self.script = script
        self.profile = {
            "models": [{"name": "org/model", "context_limit": 1 << 30}],
            "abilities": {"embeds": True, "relay_paths": RELAY_PATHS},
        } | profile
        self.attempts = []
        self.running = 0
        self.commands = []

    async def describe(self):
        return Profile(**self.profile)

    async def generate(self, attempt):
        self.attempts.append(attempt)
        self.running += 1
        try:
            await self.script(attempt)
        finally:
            self.running -= 1


class Obedient(Scripted):
    """Also takes every admin command."""

    async def clear_cache(self):
        self.commands.append("clear_cache")

    async def clear_weights(self):
        self.commands.append("clear_weights")

    async def update_weights(self, source):
        self.commands.append("update_weights")

    async def configure_shards(self, shards):
        self.commands.append((shards.load_shards_num, shards.reallocate_shard))
