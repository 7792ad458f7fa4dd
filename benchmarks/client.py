"""An HTTP client that costs little more than its system calls: it parses answers afterwards."""

import asyncio
import time
from dataclasses import dataclass, field
from typing import cast

import httptools

from benchmarks.answers import TOKEN_MARK, Fault, Question
from benchmarks.processes import HOST, TIMEOUT

_HEAD = (
    b"POST %b HTTP/1.1\r\nhost: %b:%d\r\n"
    b"content-type: application/json\r\ncontent-length: %d\r\n%b\r\n"
)


@dataclass(slots=True)
class Reply:
    """What has arrived so far. Times are those of time.perf_counter."""

    question: Question
    sent: float = 0.0
    #: 0 until the response headers have arrived.
    status: int = 0
    pieces: list[bytes] = field(default_factory=list)
    first_token: float = 0.0
    last_token: float = 0.0
    max_itl: float = 0.0

    def fault(self) -> Fault | None:
        return self.question.fault(self.status, b"".join(self.pieces))


@dataclass(slots=True)
class Progress:
    """Running counts over several clients."""

    tokens: int = 0
    #: Answers that have a first token and no end yet.
    flowing: int = 0


class Client:
    """Asks one question at a time, over a connection that it keeps while it can."""

    def __init__(self, port: int, progress: Progress | None = None) -> None:
        self._port = port
        self._progress = progress or Progress()
        self._connection: _Connection | None = None

    async def ask(self, question: Question, timeout: float = TIMEOUT) -> Reply:
        """Return the reply, complete or not. Disconnects after `timeout` seconds."""
        reply = Reply(question)
        head = _HEAD % (
            question.path,
            HOST.encode(),
            self._port,
            len(question.body),
            question.headers,
        )
        try:
            async with asyncio.timeout(timeout):
                if self._connection is None or self._connection.transport.is_closing():
                    _, self._connection = await asyncio.get_running_loop().create_connection(
                        lambda: _Connection(self._progress), HOST, self._port
                    )
                await self._connection.exchange(head, reply)
        except OSError:  # TimeoutError is one.
            self.close()
        self._progress.flowing -= bool(reply.first_token)
        return reply

    def close(self) -> None:
        if self._connection is not None:
            self._connection.transport.abort()
            self._connection = None


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport
    _reply: Reply

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()

    async def exchange(self, head: bytes, reply: Reply) -> None:
        if not self.transport.is_closing():
            self._reply, reply.sent = reply, time.perf_counter()
            self._ended.clear()
            self.transport.writelines((head, reply.question.body))
            await self._ended.wait()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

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
            elif now - reply.last_token > reply.max_itl:
                reply.max_itl = now - reply.last_token
            reply.last_token = now

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.transport.close()
        self._ended.set()
