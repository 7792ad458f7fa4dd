"""An engine that does what the prompt says, and a call to it."""

import contextlib

import grpc

from tokenplane.sdk import Engine, Failure
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED
from tokenplane.v1.profile_pb2 import ROLE_PREFILL, Profile
from tokenplane.v1.request_pb2 import ChatRequest

WORDS = ("a", "b", "c")


class Scripted(Engine):
    def __init__(self, models=("m",)):
        self.models = models
        self.traceparents = []
        self.has_failed = False

    async def describe(self):
        return Profile(
            models=[{"name": name} for name in self.models],
            abilities={"resumes": True},
            transfers=[{"method": "test"}],
        )

    async def generate(self, attempt):
        script = attempt.prompt_text
        self.traceparents.append(attempt.request.traceparent)
        if attempt.leg and attempt.leg.role == ROLE_PREFILL:
            attempt.hold(b"ticket")
            return
        if script.startswith("refuse"):
            raise Failure.invalid(f"cannot read {script!r}")
        said = len(attempt.resume.choices[0].token_ids) if attempt.resume else 0
        for position in range(said, len(WORDS)):
            if script == f"fail once at {position}" and not self.has_failed:
                self.has_failed = True
                raise Failure(REASON_ENGINE_FAILED, "as asked")
            await attempt.send(WORDS[position], position)
        attempt.finish()
        attempt.usage(10, len(WORDS), cached_tokens=4)
        if attempt.leg:
            attempt.ending.kv_failed = script == "lose the KV"
            attempt.ending.kv_bytes = 0 if attempt.ending.kv_failed else 1000


async def ask(fleet, script="answer", model="m", metadata=()):
    """Stream a chat to its end, good or bad."""
    request = ChatRequest(model=model, messages=[{"role": "user", "content": script}])
    with contextlib.suppress(grpc.aio.AioRpcError):
        async for _ in fleet.inference.StreamChat(request, metadata=metadata):
            pass
    await fleet.idle()
