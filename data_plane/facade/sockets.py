"""Binds the facade's listening sockets. The workers' parent uses this without importing uvicorn."""

import errno
import socket

from data_plane.contract.failure import StartupError
from data_plane.facade.settings import FacadeSettings
from data_plane.wire.channels import join_address

BACKLOG = 16384  # The kernel caps it at net.core.somaxconn.


def bind(settings: FacadeSettings) -> dict[str, socket.socket]:
    """Return listening sockets keyed by setting name. Several processes can share them."""
    host = settings.host.strip("[]")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    sockets: dict[str, socket.socket] = {}
    for name, port in settings.listeners().items():
        try:
            sockets[name] = listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host, port))
            listener.listen(BACKLOG)
        except OSError as problem:
            for opened in sockets.values():
                opened.close()
            address = join_address(host, port)
            is_port = problem.errno in (errno.EADDRINUSE, errno.EACCES)
            flag = "--" + (name.replace("_", "-") if is_port else "host")
            raise StartupError(
                f"cannot listen on {address}: {problem.strerror}; choose another {flag}"
            ) from None
    return sockets
