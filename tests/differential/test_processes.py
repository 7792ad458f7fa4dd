"""The main workloads on real processes, with seconds in place of minutes. All must complete."""

import asyncio
import sys

import pytest

from tests.app.rig import Router
from tests.harness.processes import ROOT, free_port
from tests.harness.waiting import until


class Site:
    def __init__(self, processes):
        self.processes, self.router = processes, Router(processes)

    def engine(self, port, slots):
        module = "tests.differential.http_engine"
        engine = self.processes.start(sys.executable, "-m", module, port, slots, cwd=ROOT)
        engine.port = port
        return engine

    async def start(self, count, slots, *flags):
        self.engines = [self.engine(free_port(), slots) for _ in range(count)]
        urls = [f"http://127.0.0.1:{engine.port}" for engine in self.engines]
        await self.router.start("serve", "--workers", 1, "--upstream", *urls, *flags)
        await self.router.has_ready(count)

    def ask(self, content, tokens, stream=True):
        async def check():
            reply = await self.router.chat(content, max_tokens=tokens, stream=stream)
            assert reply.status == 200, reply.body
            text = reply.text if stream else reply.json["choices"][0]["message"]["content"]
            assert text == "".join(f"{number} " for number in range(tokens)), reply.body[-300:]

        return asyncio.create_task(check())

    async def runs(self, count):
        async def enough():
            listed = (await self.router.http("/api/v1/requests")).json.get("requests", [])
            return sum(bool(each.get("engines")) for each in listed) >= count

        await until(enough)


@pytest.fixture
def site(processes):
    return Site(processes)


@pytest.mark.parametrize(("slots", "requests", "tokens"), [(32, 500, 4), (1, 3, 30)])
async def test_a_burst_completes_on_real_processes(site, slots, requests, tokens):
    await site.start(1, slots)
    await asyncio.gather(*(site.ask(f"q{n}", tokens, stream=n % 2 == 0) for n in range(requests)))


async def test_a_prefill_that_pauses_other_streams_completes_on_real_processes(site):
    await site.start(2, 32, "--stall-timeout", 0.5)
    await asyncio.gather(*(site.ask(f"warm up {n}", 2) for n in range(8)))
    streams = [site.ask(f"q{n}", 100) for n in range(4)]
    await site.runs(4)
    await asyncio.gather(site.ask("an image", 3), *streams)


async def test_long_unary_answers_survive_a_rolling_restart_of_real_processes(site):
    await site.start(3, 32, "--probe-interval", 0.1)
    answers = [site.ask(f"q{n}", 150, stream=False) for n in range(3)]
    await site.runs(3)
    for engine in site.engines[:2]:
        engine.terminate()
        await engine.exited()
        site.engine(engine.port, 32)
    await asyncio.gather(*answers)
    assert not (await site.router.http("/api/v1/poison")).json.get("requests")
