"""A router with default settings, scripted engines behind it, and a tap in front of it."""

import json
import signal
import sys

from tests.app.rig import Router
from tests.clients.script import BEFORE_THE_KILL, FINAL_ANSWER, text_of
from tests.clients.tap import Tap
from tests.harness.processes import ROOT, free_port
from tests.harness.waiting import until

MODEL = "org/coder"


class Rig:
    def __init__(self, processes):
        self._processes, self._folder = processes, processes.folder
        self.router = Router(processes)
        self.tap = Tap(f"http://127.0.0.1:{self.router.port}")

    async def start(self, steps, *flags, engines=1, context=65_536, model=MODEL, vision=True):
        script = {"model": model, "context": context, "vision": vision, "steps": steps}
        (self._folder / "script.json").write_text(json.dumps(script))
        ports = [free_port() for _ in range(engines)]
        module = (sys.executable, "-m", "tests.clients.engine")
        self._engines = [self._processes.start(*module, x, self._folder, cwd=ROOT) for x in ports]
        for engine in self._engines:
            await engine.says("listening")
        await self.serve([f"http://127.0.0.1:{port}" for port in ports], *flags)

    async def serve(self, upstreams, *flags):
        await self.router.start("serve", "--upstream", *upstreams, *flags)
        await self.router.has_ready(len(upstreams))
        await self.tap.start()

    async def kill_the_engine_that_hangs(self, place, agent):
        """SIGKILL it in mid-answer. The agent must have received the reasoning up to there."""
        mark = self._folder / f"hung-in-{place}"
        await until(lambda: mark.is_symlink() or agent.process.poll() is not None)
        assert mark.is_symlink(), "the agent ended early"
        if place == "reasoning":
            await until(lambda: any(BEFORE_THE_KILL.encode() in x.reply for x in self.tap.posts))
        [engine] = [each for each in self._engines if str(each.pid) == mark.readlink().name]
        engine.signal_all(signal.SIGKILL)

    def engine_log(self, *kinds):
        """What the engines completed or refused, of the given kinds or of all."""
        lines = (self._folder / "requests.jsonl").read_text().splitlines()
        return [x for x in map(json.loads, lines) if not kinds or x["kind"] in kinds]

    def model_saw(self, text):
        """Whether the text reached the model in a tool result or a user's message."""
        messages = (each for record in self.engine_log() for each in record["chat"]["messages"])
        return any(x["role"] in ("tool", "user") and text in text_of(x) for x in messages)

    async def timelines(self):
        """The router's timeline of each of the agent's requests."""
        replies = [await self.router.http(f"/api/v1/requests/{x.id}") for x in self.tap.posts]
        return [reply.json["stories"][0] for reply in replies]

    async def assert_undisturbed(self, agent):
        """The agent finished with no error and no retry, and each request has its exact usage."""
        assert await agent.finish() == 0
        assert agent.answer == FINAL_ANSWER
        assert [x for x in self.tap.exchanges if x.status != 200] == []
        posts, timelines = self.tap.posts, await self.timelines()
        assert len({exchange.body for exchange in posts}) == len(posts)
        assert {timeline["outcome"] for timeline in timelines} == {"ok"}
        charged = {
            x["requestId"]: [x["usage"]["promptTokens"], x["usage"]["completionTokens"]]
            for x in timelines
        }
        # The engines have no route but chat, so this also shows that nothing was relayed.
        answered = [x for x in self.engine_log() if x["kind"] != "count" or x["id"] in charged]
        assert charged == {x["id"]: x["usage"] for x in answered if "usage" in x}
