"""An SDK engine that says what the mock agent does. It runs under any release."""

import json
import sys

from tokenplane.sdk import Choice, Engine, Model, Output, Profile, run

MODEL, WORDS = sys.argv[1], json.loads(sys.argv[2])


class Agent(Engine):
    async def describe(self):
        return Profile(models=[Model(name=MODEL)])

    async def generate(self, attempt):
        assert attempt.prompt_text == "Tell me a story"
        await (with_deltas if hasattr(attempt, "send_reasoning") else with_outputs)(attempt)


async def with_deltas(attempt):
    for send in (attempt.send_reasoning, attempt.send):
        for word in WORDS:
            await send(word)
    for name in ("first", "second"):
        await attempt.send_tool_call(name)
        for word in WORDS:
            await attempt.send_tool_arguments(word)


async def with_outputs(attempt):
    def call(index, **function):
        piece = json.dumps([{"index": index, "function": function}])
        attempt.output(Output(choices=[Choice(index=0, tool_calls_json=piece)]))

    for word in WORDS:
        attempt.output(Output(choices=[Choice(index=0, reasoning_content=word)]))
    for word in WORDS:
        await attempt.send(word)
    for index, name in enumerate(("first", "second")):
        call(index, name=name)
        for word in WORDS:
            call(index, arguments=word)
    attempt.finish("tool_calls")


run(Agent())
