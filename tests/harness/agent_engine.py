"""An SDK engine's script that reasons, speaks and calls two tools, and can resume an answer."""

import json

from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED

PIECES = [
    *(("reasoning", word) for word in ("I ", "think.")),
    *(("text", word) for word in ("Let ", "me ", "look.")),
    *(("call", "air"), ("arguments", '{"city": '), ("arguments", '"Oslo"}')),
    *(("call", "time"), ("arguments", '{"zone": '), ("arguments", "12}")),
]
SAID = ("I think.", "Let me look.", [("air", {"city": "Oslo"}), ("time", {"zone": 12})])


async def break_off(attempt):
    raise Failure(REASON_ENGINE_FAILED, "out of memory")


def acting(stop_at=None, then=break_off, pieces=PIECES):
    """Before the piece at `stop_at` it runs `then`."""

    async def script(attempt):
        senders = {"reasoning": attempt.send_reasoning, "text": attempt.send}
        senders |= {"call": attempt.send_tool_call, "arguments": attempt.send_tool_arguments}
        known = _length_of(attempt.resume.choices[0]) if attempt.resume else 0
        for place, (kind, text) in enumerate(pieces):
            if (known := known - len(text)) < 0:
                if place == stop_at:
                    await then(attempt)
                await senders[kind](text)
        if stop_at == len(pieces):
            await then(attempt)
        attempt.usage(20, len(pieces), cached_tokens=8)

    return script


def _length_of(progress):
    calls = [call["function"] for call in json.loads(progress.tool_calls_json or "[]")]
    texts = [progress.reasoning, progress.text, *(x["name"] + x["arguments"] for x in calls)]
    return sum(map(len, texts))
