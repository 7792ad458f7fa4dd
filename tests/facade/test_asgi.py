"""The app under ASGI servers that behave otherwise than uvicorn does today."""

import asyncio
import json
import re

import pytest

from tests.facade.engines import Scripted, accept_and_stay_silent
from tests.facade.wire import ASK_STREAM, CHAT
from tests.harness.waiting import until


class Server:
    """Drives one request, and counts who reads its receive channel at once."""

    def __init__(self, app, spec_version="2.3", send_error=None):
        self.incoming = asyncio.Queue()
        self.incoming.put_nowait({"type": "http.request", "body": json.dumps(ASK_STREAM).encode()})
        self.sent, self.send_error = [], send_error
        self.readers = self.most_readers = 0
        asgi = {"version": "3.0", "spec_version": spec_version}
        scope = {"type": "http", "asgi": asgi, "method": "POST", "path": CHAT, "headers": []}
        self.task = asyncio.create_task(app(scope, self.receive, self.send))

    async def receive(self):
        self.readers += 1
        self.most_readers = max(self.most_readers, self.readers)
        try:
            return await self.incoming.get()
        finally:
            self.readers -= 1

    async def send(self, message):
        if self.send_error is TimeoutError:  # This one comes after a wait.
            await asyncio.sleep(0)
        if self.send_error:
            raise self.send_error
        self.sent.append(message)


@pytest.mark.parametrize("spec_version", ["2.3", "2.4"])
async def test_a_disconnect_is_heard_under_either_spec_by_one_reader(site, spec_version):
    engine = await site.add(Scripted(accept_and_stay_silent))
    server = Server(site.server.app, spec_version)
    await until(lambda: server.sent)
    server.incoming.put_nowait({"type": "http.disconnect"})
    await server.task
    await until(lambda: not engine.running)
    assert server.most_readers == 1


@pytest.mark.parametrize("error", [OSError, asyncio.CancelledError, TimeoutError])
async def test_a_header_send_that_fails_releases_the_request(site, error):
    engine = await site.add(Scripted(accept_and_stay_silent))
    await Server(site.server.app, "2.4", error).task
    await until(lambda: engine.attempts and not engine.running)
    await site.idle()


async def test_a_cancelled_handler_releases_the_request(site):
    engine = await site.add(Scripted(accept_and_stay_silent))
    server = Server(site.server.app)
    await until(lambda: engine.running)
    server.task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await server.task
    await until(lambda: not engine.running)


async def test_sends_that_always_wait_keep_their_order(site):
    class OneTurn:
        """An awaitable that is no coroutine, as servers written in other languages return."""

        def __await__(self):
            return iter([None])

    class Waiting(Server):
        def send(self, message):
            self.sent.append(message.get("body", b""))
            return OneTurn()

    await site.add(Scripted())
    server = Waiting(site.server.app)
    await until(lambda: b"[DONE]" in b"".join(server.sent))
    assert re.findall('"content":"(.*?)"', b"".join(server.sent).decode()) == [
        "Hel",
        "lo",
        " wörld",
    ]
    server.incoming.put_nowait({"type": "http.disconnect"})
    await server.task
