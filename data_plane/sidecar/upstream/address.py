"""An engine's address: an HTTP URL or a unix socket."""

import ipaddress
import os
import socket
from dataclasses import dataclass
from typing import Self

import xxhash
from yarl import URL

from data_plane.contract.failure import StartupError

_SOCKET_SCHEMES = ("unix://", "unix:", "ipc://")
_FORMS = "give http://HOST:PORT, https://HOST:PORT or the path of a unix socket"


@dataclass(frozen=True)
class Address:
    #: The base URL, to which a route's path is appended.
    url: URL
    socket_path: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        for scheme in _SOCKET_SCHEMES:
            if text.startswith(scheme):
                return cls(URL("http://localhost"), os.path.abspath(text.removeprefix(scheme)))
        if text.startswith(("/", "./", "../")):
            return cls(URL("http://localhost"), os.path.abspath(text))
        # The error omits the URL, which may contain a password or a key.
        if "@" in text or "?" in text:
            raise StartupError(
                "an engine's URL cannot hold credentials or a query: use --upstream-api-key"
            )
        try:
            url = URL(text if "://" in text else f"http://{text}")
            usable = url.scheme in ("http", "https") and url.host and url.port
        except ValueError:
            usable = False
        if not usable or any(char.isspace() for char in text):
            raise StartupError(f"{text!r} is not an engine's address: {_FORMS}")
        # Accept an OpenAI client's base URL, which ends in /v1.
        return cls(url.with_path(url.path.rstrip("/").removesuffix("/v1")))

    def __str__(self) -> str:
        return f"unix:{self.socket_path}" if self.socket_path else str(self.url).rstrip("/")

    @property
    def public_host(self) -> str:
        """The engine's host as seen from another machine."""
        host = self.url.host or ""
        try:
            address = ipaddress.ip_address(host)
        except ValueError:
            return socket.gethostname() if host == "localhost" else host
        return socket.gethostname() if address.is_loopback or address.is_unspecified else host

    @property
    def engine_name(self) -> str:
        """A default name that is unique to this engine and stable across restarts."""
        # Hosts behind different NATs can share an address, so hash this machine's name too.
        digest = xxhash.xxh32_hexdigest(f"{socket.gethostname()} {self}".encode())
        port = "" if self.socket_path else f"-{self.url.port}"
        return f"{self.public_host[:100]}{port}-{digest[:6]}"
