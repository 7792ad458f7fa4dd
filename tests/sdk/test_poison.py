"""A request that ends the process of an SDK engine."""

import sys

from tests.harness.fleet import Fleet
from tests.harness.scripted import Asked, chat
from tests.harness.waiting import until

ENGINE = """
import os, sys
from tokenplane.sdk import Engine, run
from tokenplane.v1.profile_pb2 import Profile

class Fragile(Engine):
    async def describe(self):
        return Profile(models=[{"name": "m"}])

    async def generate(self, attempt):
        if attempt.prompt_text == "crash":
            os._exit(1)
        await attempt.send("hello")

run(Fragile(), control_plane=sys.argv[1])
"""


async def test_it_ends_two_and_the_third_serves_on(processes):
    async with Fleet() as fleet:
        for _ in range(3):
            processes.start(sys.executable, "-c", ENGINE, fleet.address)
        await until(lambda: len(fleet.plane.registry.engines) == 3)
        for _ in range(3):
            assert (await Asked(fleet.server.inference, chat("crash"))).outcome == "poison"
        assert (await Asked(fleet.server.inference)).said == "hello"
