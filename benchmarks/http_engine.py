"""A cheap HTTP engine that frames its answers as vLLM does and says the simulated engine's text.

python -m benchmarks.http_engine PORT STEP_SECONDS [vllm|fastdeploy]

A prompt takes no time: a unary answer, or a stream's first token, goes out at once. Streams then
get a token each per step, in a write of its own. As FastDeploy, it stamps each chunk with the time.
"""

import asyncio
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from typing import cast

import httptools
import msgspec
import uvloop

from benchmarks.answers import MODEL, part_of
from benchmarks.processes import HOST
from data_plane.simulated.text import answer, first_id, token

STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\n"
    b"transfer-encoding: chunked\r\n\r\n"
)
_DELTAS = {
    "text": b'{"content":"%b"}',
    "reasoning": b'{"reasoning":"%b"}',
    "arguments": b'{"tool_calls":[{"index":0,"function":{"arguments":"%b"}}]}',
}
_CALL = {"id": "call_1", "type": "function", "index": 0, "function": {"name": "run"}}


class Message(msgspec.Struct):
    content: str | None = None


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
        return self.messages[-1].content or ""

    @property
    def length(self) -> int:
        return self.max_completion_tokens or self.max_tokens

    @property
    def usage(self) -> dict[str, int]:
        prompt_tokens = sum(len(message.content or "") for message in self.messages) // 4 + 1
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


def writes(chat: Chat, dialect: str = "vllm") -> Iterator[bytes]:
    """What a stream writes in each step. The role comes with the first token."""
    head = envelope("chat.completion.chunk")
    before, token_chunk = (_vllm if dialect == "vllm" else _fastdeploy)(chat, head)
    first, last = first_id(chat.prompt, 0), chat.length - 1
    for position in range(last):
        yield before + _frame(token_chunk(*token(first, position), False))
        before = b""
    ending = _frame(token_chunk(*token(first, last), True))
    if chat.stream_options and chat.stream_options.include_usage:
        ending += _event(head | {"choices": [], "usage": chat.usage})
    yield before + ending + _frame(b"[DONE]") + b"0\r\n\r\n"


#: The chunk of a token, from its text, its id and whether it is the last.
TokenChunk = Callable[[str, int, bool], bytes]


def _vllm(chat: Chat, head: dict[str, object]) -> tuple[bytes, TokenChunk]:
    """The events before the first token, and the form of the others."""

    def choices(**delta: object) -> dict[str, object]:
        return {"choices": [{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}]}

    part = part_of(chat.prompt)
    prompt = {"prompt_token_ids": chat.prompt_token_ids}
    before = _event(head | choices(role="assistant", content="") | prompt)
    if part == "arguments":
        before += _event(head | choices(tool_calls=[_CALL]))
    form = (
        msgspec.json.encode(head)[:-1]
        + b',"choices":[{"index":0,"delta":%b,' % _DELTAS[part]
        + b'"logprobs":null,"finish_reason":%b,"token_ids":%b}]}'
    )

    def chunk(text: str, token_id: int, last: bool) -> bytes:
        ids = b"[%d]" % token_id if chat.return_token_ids else b"null"
        return form % (text.encode(), b'"length","stop_reason":null' if last else b"null", ids)

    return before, chunk


def _fastdeploy(chat: Chat, head: dict[str, object]) -> tuple[bytes, TokenChunk]:
    role = {"role": "assistant", "content": "", "prompt_token_ids": chat.prompt_token_ids}
    before, began = _event(head | {"choices": [{"index": 0, "delta": role}]}), time.monotonic()
    form = (
        msgspec.json.encode(head)[:-1] + b',"choices":[{"index":0,"delta":{"content":"%b",'
        b'"prompt_token_ids":null,"completion_token_ids":%b,"reasoning_content":"",'
        b'"tool_calls":null%b},"logprobs":null,"arrival_time":%a%b}]}'
    )

    def chunk(text: str, token_id: int, last: bool) -> bytes:
        data, ids, raw = text.encode(), b"null", b""
        if chat.return_token_ids:
            ids, raw = b"[%d]" % token_id, b',"completion_tokens":"%b"' % data
        finish = b',"finish_reason":"length"' if last else b""
        return form % (data, ids, raw, time.monotonic() - began, finish)

    return before, chunk


def _event(value: object) -> bytes:
    return _frame(msgspec.json.encode(value))


def _frame(data: bytes) -> bytes:
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Connection(asyncio.Protocol):
    def __init__(
        self, streams: dict[asyncio.Transport, Iterator[bytes]], paced: bool, dialect: str
    ) -> None:
        self._dialect = dialect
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
            card = {"id": MODEL, "object": "model", "owned_by": self._dialect}
            self._reply({"object": "list", "data": [card | {"max_model_len": 100_000_000}]})
        elif path == b"/health":
            self._reply({})
        else:
            self._reply({"detail": "Not Found"}, b"404 Not Found")

    def _answer(self, chat: Chat) -> None:
        if not chat.stream:
            self._reply(completion(chat))
        elif self._paced:
            self._streams[self._transport] = rest = writes(chat, self._dialect)
            self._transport.write(STREAM_HEAD + next(rest))
        else:
            self._transport.write(STREAM_HEAD + b"".join(writes(chat, self._dialect)))

    def _reply(self, value: object, status: bytes = b"200 OK") -> None:
        body = msgspec.json.encode(value)
        head = b"HTTP/1.1 %b\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n"
        self._transport.write(head % (status, len(body)) + body)


async def run(port: int, step: float, dialect: str = "vllm") -> None:
    streams: dict[asyncio.Transport, Iterator[bytes]] = {}
    loop = asyncio.get_running_loop()
    server = await loop.create_server(
        lambda: Connection(streams, step > 0, dialect), HOST, port, backlog=4096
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
    uvloop.run(run(int(sys.argv[1]), float(sys.argv[2]), *sys.argv[3:4]))
