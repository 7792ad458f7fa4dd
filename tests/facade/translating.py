"""What the tests of the translated APIs share."""

import json

from data_plane.codec.requests import request_json
from tests.facade.engines import Scripted
from tests.harness.agent_engine import acting
from tokenplane.v1.output_pb2 import Output

PNG = "data:image/png;base64,AAAA"
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "air", "description": "Air", "parameters": SCHEMA}}


async def chat_engine(site, script=None):
    """One that has no route but chat."""
    return await site.add(Scripted(script or acting(), abilities={}))


def chat_of(engine):
    """The chat that it was last asked for."""
    return request_json(engine.attempts[-1].request)


def call(id, arguments):
    function = {"name": "air", "arguments": json.dumps(arguments, separators=(",", ":"))}
    return {"id": id, "type": "function", "function": function}


def ending_with(finish_reason, **fields):
    async def script(attempt):
        await attempt.send("Hello")
        choice = {"finish_reason": finish_reason, "extra_json": json.dumps(fields)}
        attempt.output(Output(choices=[choice]))
        attempt.usage(3, 1)

    return script


async def events_of(site, path, body):
    async with site.http.post(path, json=body | {"stream": True}) as reply:
        lines = (await reply.text()).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [f"event: {x['type']}" for x in events] == [x for x in lines if x.startswith("event: ")]
    return events
