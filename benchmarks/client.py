"""An HTTP client that costs little more than its system calls: it parses answers afterwards."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field
from typing import cast

import httptools

from benchmarks.answers import TOKEN_MARK, Fault, Question, fault_of
from benchmarks.processes import HOST, PATIENCE

_HEAD = (
    b"POST /v1/chat/completions HTTP/1.1\r\nhost: %b:%d\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n\r\n"
)


@dataclass(slots=True)
class Reply:
    """What has arrived so far. Times are those of time.perf_counter."""

    question: Question
    sent: float = 0.0
    #: 0 until a head has come.
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    first_token: float = 0.0
    last_token: float = 0.0
    longest_gap: float = 0.0

    def fault(self) -> Fault | None:
        return fault_of(self.question, self.status, b"".join(self.pieces))


@dataclass(slots=True)
class Progress:
    """Running counts over several clients."""

    tokens: int = 0
    #: Answers that have a first token and no end yet.
    flowing: int = 0


class Client(asyncio.Protocol):
    """Asks one question at a time, over a connection that it keeps while it can."""

    _reply: Reply
    _ended: asyncio.Future[None]

    def __init__(self, port: int, progress: Progress | None = None) -> None:
        self._port = port
        self._progress = progress or Progress()
        self._transport: asyncio.Transport | None = None

    async def ask(self, question: Question, patience: float = PATIENCE) -> Reply:
        """The reply, whole or not. The client hangs up after `patience` seconds."""
        loop = asyncio.get_running_loop()
        reply = self._reply = Reply(question)
        body = question.body
        with contextlib.suppress(OSError):  # TimeoutError is one.
            async with asyncio.timeout(patience):
                if self._transport is None:
                    await loop.create_connection(lambda: self, HOST, self._port)
                self._ended = loop.create_future()
                assert self._transport is not None
                reply.sent = time.perf_counter()
                self._transport.writelines((_HEAD % (HOST.encode(), self._port, len(body)), body))
                await self._ended
            return self._end(reply)
        await self.close()
        return self._end(reply)

    async def close(self) -> None:
        if self._transport is not None:
            self._ended = asyncio.get_running_loop().create_future()
            self._transport.abort()
            await self._ended

    def _end(self, reply: Reply) -> Reply:
        self._progress.flowing -= bool(reply.first_token)
        return reply

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._parser = httptools.HttpResponseParser(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._transport = None
        self._wake()

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()

    def on_body(self, body: bytes) -> None:
        reply = self._reply
        reply.pieces.append(body)
        if tokens := body.count(TOKEN_MARK):
            now = time.perf_counter()
            self._progress.tokens += tokens
            if not reply.first_token:
                reply.first_token = now
                self._progress.flowing += 1
            elif now - reply.last_token > reply.longest_gap:
                reply.longest_gap = now - reply.last_token
            reply.last_token = now

    def on_message_complete(self) -> None:
        if self._parser.should_keep_alive():
            self._wake()
        elif self._transport is not None:
            self._transport.close()

    def _wake(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
