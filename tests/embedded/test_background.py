"""Background work on the embedded engine."""

import asyncio

from data_plane.access.keys import Access
from data_plane.embedded.engine import EmbeddedEngine
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.sdk.settings import LinkSettings
from tests.harness.fleet import Fleet
from tests.harness.model import model_folder
from tests.harness.scripted import Asked, chat
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND

TOPICS = ("the sea", "a fox", "trains")
GREEDY = {"temperature": 0, "max_tokens": 16}


def line(topic):
    request = chat(f"Write a long story about {topic}.", stream=False, sampling=GREEDY)
    request.priority = PRIORITY_BACKGROUND
    return request


async def test_a_greedy_batch_is_the_same_with_and_without_preemption():
    async def batch():
        asked = await asyncio.gather(*(Asked(inference, line(topic)) for topic in TOPICS))
        return [
            (x.said, x.ending.usage.prompt_tokens, x.ending.usage.completion_tokens) for x in asked
        ]

    settings = EmbeddedSettings(model=str(model_folder()), threads=1)
    async with Fleet() as fleet:
        await fleet.add(EmbeddedEngine(settings, LinkSettings(), Access(None)), capacity=1)
        inference, plane = fleet.server.inference, fleet.plane
        expected = await batch()
        assert all(tokens == 16 for *_, tokens in expected) and not plane.totals.preemptions

        preempted = asyncio.ensure_future(batch())
        while not preempted.done():
            if any(job.running and job.running.deltas >= 5 for job in plane.jobs):
                await Asked(inference, chat("Hi", sampling={"max_tokens": 1}))
            await asyncio.sleep(0.005)
        assert await preempted == expected
        assert plane.totals.preemptions
