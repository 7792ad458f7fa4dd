"""An SDK engine that says what the mock agent does."""

import json
import sys

from tokenplane.sdk import Engine, Model, Profile, run

MODEL, WORDS = sys.argv[1], json.loads(sys.argv[2])


class Agent(Engine):
    async def describe(self):
        return Profile(models=[Model(name=MODEL)])

    async def generate(self, attempt):
        assert attempt.prompt_text == "Tell me a story"
        for send in (attempt.send_reasoning, attempt.send):
            for word in WORDS:
                await send(word)
        for name in ("first", "second"):
            await attempt.send_tool_call(name)
            for word in WORDS:
                await attempt.send_tool_arguments(word)


run(Agent())
