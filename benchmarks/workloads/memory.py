"""The most memory that one large request takes in `serve --upstream`, over its size.

Each body is as costly as its kind can be within the limits, and goes to a fresh process.
"""

import contextlib
import re
from collections.abc import Callable
from io import BytesIO
from pathlib import Path

import aiohttp
import grpc
import msgspec
from aiohttp import web
from google.protobuf.json_format import MessageToDict

from benchmarks.answers import MODEL
from benchmarks.processes import HOST, Process, Processes, free_port
from benchmarks.results import FAULTS, Result
from benchmarks.rounds import Plan, record
from benchmarks.shapes import Stage, attached
from data_plane.codec.jsontext import Object
from data_plane.codec.limits import MAX_MESSAGES, MAX_PARTS, MAX_PROMPTS, MAX_VALUES
from data_plane.codec.requests import Kind, decode_request
from data_plane.sidecar.upstream.request import PATH_OF

MEGABYTES = 24
SIZE = MEGABYTES * 10**6
_RPC_OF = {"chat": "Chat", "completion": "Complete", "embedding": "Embed"}


def _chat(content: object) -> tuple[Kind, Object]:
    return "chat", {"messages": [{"role": "user", "content": content}]}


def _parts(count: int, size: int) -> list[Object]:
    return [{"type": "text", "text": "a" * size}] * count


BODIES: dict[str, Callable[[], tuple[Kind, Object]]] = {
    "one text": lambda: _chat("a" * SIZE),
    "one text with an emoji": lambda: _chat("a" * SIZE + "\N{GRINNING FACE}"),
    "most messages": lambda: (
        "chat",
        {"messages": [{"role": "user", "content": "a" * 300}] * MAX_MESSAGES},
    ),
    "most parts": lambda: _chat(_parts(MAX_PARTS, 300)),
    "most inputs": lambda: ("embedding", {"input": ["a" * 300] * MAX_PROMPTS}),
    "most token ids": lambda: ("completion", {"prompt": [12_345] * (MAX_VALUES - 10)}),
}


async def run(plan: Plan, processes: Processes) -> Result:
    result = Result("Peak memory of one request, over its size as JSON", subject="body")
    runner = web.ServerRunner(web.Server(_answer))
    await runner.setup()
    await web.TCPSite(runner, HOST, port := free_port()).start()
    stage = Stage(processes, plan.cores, 0)
    for name, make in BODIES.items():
        kind, value = make()
        body, faults = msgspec.json.encode(value), 0
        sample = {"MB": len(body) / 1e6}
        for door in ("HTTP", "REST", "gRPC"):
            served = await stage.serve("--upstream", f"http://{HOST}:{port}")
            await attached(served.process, served.port, 1)
            before = _reset_peak(served.process)
            faults += not await _send(door, served.port, served.control_plane, kind, body)
            sample[door] = (_status(served.process, "VmHWM") - before) / len(body)
            served.process.kill()
        record(result, name, sample | {FAULTS: faults})
        worst = max(sample[door] for door in ("HTTP", "REST", "gRPC"))
        result.target(f"Memory of a request / its size: {name}", worst, limit=8)
    await runner.cleanup()
    return result


async def _answer(request: web.BaseRequest) -> web.Response:
    async for _ in request.content.iter_any():
        pass
    return web.json_response({"data": [{"id": MODEL}], "choices": []})


async def _send(door: str, port: int, control_plane: str, kind: Kind, body: bytes) -> bool:
    path = PATH_OF[kind]
    if door != "HTTP":
        message = getattr(decode_request(kind, body), kind)
        if door == "gRPC":
            async with grpc.aio.insecure_channel(control_plane) as channel:
                call: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
                    f"/tokenplane.v1.InferenceService/{_RPC_OF[kind]}"
                )
                with contextlib.suppress(grpc.aio.AioRpcError):
                    await call(message.SerializeToString())
                    return True
            return False
        path = "/api" + path.replace("chat/completions", "chat")
        body = msgspec.json.encode(MessageToDict(message))
    async with aiohttp.request("POST", f"http://{HOST}:{port}{path}", data=BytesIO(body)) as reply:
        return reply.ok


def _reset_peak(process: Process) -> int:
    Path(f"/proc/{process.pid}/clear_refs").write_text("5")
    return _status(process, "VmRSS")


def _status(process: Process, name: str) -> int:
    text = Path(f"/proc/{process.pid}/status").read_text()
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", text)[0])
