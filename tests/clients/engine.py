"""A chat-only engine for the scripted model, in a process of its own so that a test can kill it.

python -m tests.clients.engine PORT FOLDER

The engines of a test share FOLDER. They read `script.json` there, append each request that they
answer or refuse to `requests.jsonl`, and create `hung-in-*` with their process id when they hang.
"""

import asyncio
import contextlib
import json
import os
import sys
from pathlib import Path

from aiohttp import web

from tests.clients.script import BEFORE_THE_KILL, Answer, Step, answer_to, count_tokens, has_image
from tests.sidecar.mocks.openai import OpenAiMock, Refusal, event, forever, open_stream


class ScriptedEngine(OpenAiMock):
    def __init__(self, port, folder):
        script = json.loads((folder / "script.json").read_text())
        super().__init__([script["model"]], script["context"])
        self.port, self._folder = port, folder
        self._has_vision = script["vision"]
        self._steps = [Step(*step) for step in script["steps"]]

    async def generate(self, request):
        chat = await request.json()
        prompt = count_tokens([chat["messages"], chat.get("tools")])
        limit = chat.get("max_completion_tokens") or chat.get("max_tokens") or 1
        record = {"id": request.headers.get("x-request-id"), "chat": chat}
        if not self._has_vision and has_image(chat):
            raise Refusal(400, f"{chat['model']} is not a multimodal model")
        if prompt + limit > self.context:
            self._log(record | {"kind": "overflow"})
            raise Refusal(
                400,
                f"This model's maximum context length is {self.context} tokens. However, you "
                f"requested {prompt + limit} tokens ({prompt} in the messages, {limit} in the "
                "completion).",
            )
        # The sidecar probes, and counts tokens, with one-token requests.
        is_count = 1 in (chat.get("max_completion_tokens"), chat.get("max_tokens"))
        answer = Answer("count", "") if is_count else answer_to(chat, self._steps)
        output = count_tokens([answer.text, answer.arguments])
        usage = {"prompt_tokens": prompt, "completion_tokens": output}
        usage["total_tokens"] = prompt + output
        head = {"id": "chat", "created": 1, "model": chat["model"]}
        record |= {"kind": answer.kind, "usage": [prompt, output]}
        if not chat.get("stream"):
            self._log(record)
            message = {"role": "assistant", "content": answer.text}
            choice = {"index": 0, "message": message, "finish_reason": "stop"}
            return web.json_response(head | {"choices": [choice], "usage": usage})

        stream, head = await open_stream(request), head | {"object": "chat.completion.chunk"}

        async def send(delta, finish=None):
            choice = {"index": 0, "delta": delta, "finish_reason": finish}
            await stream.write(event(head | {"choices": [choice]}))

        await self._stream(answer, send, f"call_{len(chat['messages'])}")
        self._log(record)
        await send({}, "tool_calls" if answer.step else "stop")
        await stream.write(event(head | {"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return stream

    async def _stream(self, answer, send, call_id):
        step = answer.step
        hang_in = step.hang_in if step else ""
        await send({"role": "assistant", "content": ""})
        await send({"reasoning_content": BEFORE_THE_KILL if hang_in == "reasoning" else "Short"})
        if hang_in == "reasoning":
            await self._hang_once(hang_in)
        await send({"reasoning_content": " thoughts."})
        await send({"content": answer.text})
        if step:
            call = {"index": 0, "id": call_id, "type": "function"}
            await send({"tool_calls": [call | {"function": {"name": answer.tool}}]})
            for at, character in enumerate(answer.arguments):
                await send({"tool_calls": [{"index": 0, "function": {"arguments": character}}]})
                await asyncio.sleep(step.seconds / len(answer.arguments))
                if hang_in == "call" and at == len(answer.arguments) // 2:
                    await self._hang_once(hang_in)

    async def _hang_once(self, place):
        with contextlib.suppress(FileExistsError):
            (self._folder / f"hung-in-{place}").symlink_to(str(os.getpid()))
            await forever()

    def _log(self, record):
        with (self._folder / "requests.jsonl").open("ab", buffering=0) as log:
            log.write(json.dumps(record).encode() + b"\n")


async def main():
    await ScriptedEngine(int(sys.argv[1]), Path(sys.argv[2])).start()
    print("listening", flush=True)
    await forever()


asyncio.run(main())
