"""A TCP relay on loopback that can fall silent while it keeps its sockets open."""

import asyncio
import contextlib


class Relay:
    def __init__(self, port):
        self._target = port
        self.forwarding = asyncio.Event()
        self.forwarding.set()
        self.connections = self.packets_up = 0
        self._tasks = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *_):
        self._server.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def hang_up(self):
        """End the open connections, with whatever they hold back."""
        for task in self._tasks:
            task.cancel()

    def passes(self, data):
        """Whether the client's bytes are forwarded. If not, the connection ends."""
        return True

    async def _accept(self, reader, writer):
        self.connections += 1
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._target)
        for ends in ((reader, far_writer, 1), (far_reader, writer, 0)):
            self._tasks.add(asyncio.create_task(self._copy(*ends)))

    async def _copy(self, reader, writer, upward):
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            while True:
                data = await reader.read(1 << 16)
                await self.forwarding.wait()
                if not data or (upward and not self.passes(data)):
                    return
                self.packets_up += upward
                writer.write(data)
                await writer.drain()
