"""A cheap HTTP engine that frames its answers as vLLM does and says the simulated engine's text.

python -m benchmarks.http_engine PORT STEP_SECONDS

A prompt takes no time: a plain answer, or a stream's first token, goes out at once. Streams then
get a token each per step, in a write of its own.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import Iterator
from typing import cast

import httptools
import msgspec
import uvloop

from benchmarks.answers import MODEL
from benchmarks.processes import HOST
from data_plane.simulated.text import answer, first_id, token

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
MODELS = {
    "object": "list",
    "data": [{"id": MODEL, "object": "model", "owned_by": "vllm", "max_model_len": 100_000_000}],
}


class Message(msgspec.Struct):
    content: str


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Chat(msgspec.Struct):
    messages: list[Message]
    max_tokens: int = 16
    max_completion_tokens: int | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False

    @property
    def prompt(self) -> str:
        return self.messages[-1].content

    @property
    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    @property
    def usage(self) -> dict[str, int]:
        prompt_tokens = len(self.prompt) // 4 + 1
        return {
            "prompt_tokens": prompt_tokens,
            "total_tokens": prompt_tokens + self.length,
            "completion_tokens": self.length,
        }

    @property
    def prompt_token_ids(self) -> msgspec.Raw | None:
        if not self.return_token_ids:
            return None
        return msgspec.Raw(b"[%b1]" % (b"4821," * (self.usage["prompt_tokens"] - 1)))


def envelope(kind: str) -> dict[str, object]:
    identity = f"chatcmpl-{secrets.token_hex(16)}"
    return {"id": identity, "object": kind, "created": int(time.time()), "model": MODEL}


def completion(chat: Chat) -> dict[str, object]:
    texts, ids = zip(*answer(chat.prompt, chat.length), strict=True)
    choice = {
        "index": 0,
        "message": {"role": "assistant", "content": "".join(texts), "tool_calls": []},
        "logprobs": None,
        "finish_reason": "length",
        "stop_reason": None,
        "token_ids": ids if chat.return_token_ids else None,
    }
    return envelope("chat.completion") | {
        "choices": [choice],
        "usage": chat.usage,
        "prompt_token_ids": chat.prompt_token_ids,
    }


def writes(chat: Chat) -> Iterator[bytes]:
    """What a stream writes in each step. The role comes with the first token."""
    head = envelope("chat.completion.chunk")
    role = {"role": "assistant", "content": ""}
    opening = {"index": 0, "delta": role, "logprobs": None, "finish_reason": None}
    before = _event(head | {"choices": [opening], "prompt_token_ids": chat.prompt_token_ids})
    template = (
        msgspec.json.encode(head)[:-1] + b',"choices":[{"index":0,"delta":{"content":"%b"},'
        b'"logprobs":null,"finish_reason":%b,"token_ids":%b}]}'
    )
    first, last = first_id(chat.prompt, 0), chat.length - 1
    for position in range(chat.length):
        text, token_id = token(first, position)
        ids = b"[%d]" % token_id if chat.return_token_ids else b"null"
        if position < last:
            yield before + _frame(template % (text.encode(), b"null", ids))
            before = b""
        else:
            ending = _frame(template % (text.encode(), b'"length","stop_reason":null', ids))
            if chat.stream_options and chat.stream_options.include_usage:
                ending += _event(head | {"choices": [], "usage": chat.usage})
            yield before + ending + _frame(b"[DONE]") + b"0\r\n\r\n"


def _event(value: object) -> bytes:
    return _frame(msgspec.json.encode(value))


def _frame(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Connection(asyncio.Protocol):
    def __init__(self, streams: dict[asyncio.Transport, Iterator[bytes]], paced: bool) -> None:
        self._streams = streams
        self._paced = paced
        self._parser = httptools.HttpRequestParser(self)
        self._path = b""
        self._body: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._streams.pop(self._transport, None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_url(self, url: bytes) -> None:
        self._path += url

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        path, body = self._path, b"".join(self._body)
        self._path, self._body = b"", []
        if path == b"/v1/chat/completions":
            self._answer(msgspec.json.decode(body, type=Chat))
        elif path == b"/v1/models":
            self._reply(MODELS)
        elif path == b"/health":
            self._reply({})
        else:
            self._reply({"detail": "Not Found"}, b"404 Not Found")

    def _answer(self, chat: Chat) -> None:
        if not chat.stream:
            self._reply(completion(chat))
        elif self._paced:
            self._streams[self._transport] = rest = writes(chat)
            self._transport.write(STREAM_HEAD + next(rest))
        else:
            self._transport.write(STREAM_HEAD + b"".join(writes(chat)))

    def _reply(self, value: object, status: bytes = b"200 OK") -> None:
        body = msgspec.json.encode(value)
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(body)) + body)


async def run(port: int, step: float) -> None:
    streams: dict[asyncio.Transport, Iterator[bytes]] = {}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Connection(streams, step > 0), HOST, port, backlog=4096
    )
    if not step:
        await server.serve_forever()
    due = time.monotonic()
    while True:
        # A late step is not made up for, so an overloaded core shows as a lower rate.
        now = time.monotonic()
        due = max(due + step, now)
        await asyncio.sleep(due - now)
        for transport, rest in list(streams.items()):
            if transport.is_closing() or (data := next(rest, None)) is None:
                del streams[transport]
            else:
                transport.write(data)


if __name__ == "__main__":
    uvloop.run(run(int(sys.argv[1]), float(sys.argv[2])))
