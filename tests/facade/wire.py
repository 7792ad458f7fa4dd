"""HTTP by hand, for clients that no library would be: slow, silent or rude."""

import asyncio
import json
import socket

CHAT = "/v1/chat/completions"
ASK = {"model": "org/model", "messages": [{"role": "user", "content": "hi"}]}
ASK_STREAM = ASK | {"stream": True}


def post(body, path=CHAT, *headers):
    body = json.dumps(body).encode()
    head = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {len(body)}", *headers]
    return "\r\n".join(head).encode() + b"\r\n\r\n" + body


class Client:
    """A connection that reads only when told to."""

    def __init__(self):
        self.socket = socket.socket()
        self.socket.setblocking(False)
        self.received = bytearray()

    async def connect(self, port):
        await asyncio.get_running_loop().sock_connect(self.socket, ("127.0.0.1", port))

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def read_until(self, mark):
        searched = 0
        while self.received.find(mark, searched) < 0:
            searched = max(0, len(self.received) - len(mark))
            assert await self._read(), f"closed before {mark!r}: {bytes(self.received[-500:])!r}"
        return bytes(self.received)

    async def read_to_end(self):
        while await self._read():
            pass
        return bytes(self.received)

    def close(self):
        self.socket.close()

    async def _read(self):
        try:
            data = await asyncio.get_running_loop().sock_recv(self.socket, 1 << 20)
        except ConnectionResetError:
            return False
        self.received += data
        return bool(data)
