"""Creates gRPC channels and servers with Tokenplane's channel options and TLS settings."""

import asyncio
import socket
from collections.abc import Callable
from typing import Any

import grpc

from data_plane.access.keys import Access
from data_plane.access.tls import Certificates
from data_plane.contract.failure import Failure, StartupError
from tokenplane.v1.error_pb2 import REASON_UNAVAILABLE

# Responses and reassembled frames are not limited by --max-body-bytes, so they need their own
# limit.
MAX_MESSAGE_BYTES = 1 << 30

_KEEPALIVE = (
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
)
_CHANNEL = (
    *_KEEPALIVE,
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    # A shared subchannel would carry its reconnection backoff over to a fresh channel.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
_SERVER = (
    ("grpc.so_reuseport", 0),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    # With BDP probing, gRPC grows the flow control window until it buffers whole unread messages.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 1 << 20),
    # Do not reject calls when a whole fleet reconnects at once.
    ("grpc.server.max_pending_requests", 100_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
)


def open_channel(address: str, access: Access, name: str = "") -> grpc.aio.Channel:
    """Open a channel to HOST:PORT or unix:PATH.

    `name` is the host name that `address` was resolved from, for TLS verification. Unix sockets
    rely on file permissions and never use TLS.
    """
    files = access.certificates
    if address.startswith("unix:") or not (files.ca or files.cert):
        return grpc.aio.insecure_channel(address, _CHANNEL)
    credentials = grpc.ssl_channel_credentials(files.ca, files.key, files.cert)
    name = access.settings.tls_server_name or name
    expected = (("grpc.ssl_target_name_override", name),) if name else ()
    return grpc.aio.secure_channel(address, credentials, (*_CHANNEL, *expected))


def new_server(max_message_bytes: int) -> grpc.aio.Server:
    limit = ("grpc.max_receive_message_length", max_message_bytes)
    return grpc.aio.server(options=(*_SERVER, *_KEEPALIVE, limit))


def listen(server: grpc.aio.Server, address: str, access: Access, flag: str) -> int:
    """Bind HOST:PORT or unix:PATH and return the port. `flag` is named in the error message."""
    try:
        _probe(address)
        if address.startswith("unix:") or not access.certificates.cert:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, _server_credentials(access))
    except (OSError, RuntimeError) as problem:
        cause = problem.strerror if isinstance(problem, OSError) else "the address cannot be bound"
        raise StartupError(f"cannot listen on {address}: {cause}; choose another {flag}") from None


def _server_credentials(access: Access) -> grpc.ServerCredentials:
    """Return credentials that pick up a reloaded certificate before each handshake."""
    in_use = access.certificates

    def configuration(files: Certificates) -> grpc.ServerCertificateConfiguration:
        pairs = [(files.key or b"", files.cert or b"")]
        return grpc.ssl_server_certificate_configuration(pairs, files.client_ca)

    def newer() -> Any:
        nonlocal in_use
        before, in_use = in_use, access.certificates
        return None if in_use is before else configuration(in_use)

    return grpc.dynamic_ssl_server_credentials(configuration(in_use), newer, bool(in_use.client_ca))


def join_address(host: str, port: int | str) -> str:
    return f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or int(port) > 65535:
        raise StartupError(f"{address!r} is not an address; write HOST:PORT or unix:PATH")
    return host.strip("[]"), int(port)


async def resolve(address: str) -> list[str]:
    """Resolve a name to all its addresses, such as one per replica of a headless service.

    A dual-stack replica must count only once, so IPv6 is used only if there is no IPv4 address.
    """
    if address.startswith("unix:"):
        return [address]
    host, port = split_address(address)
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    found = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return sorted({join_address(str(entry[4][0]), port) for entry in found})


def _probe(address: str) -> None:
    """Test the address, and raise the OSError that gRPC would only log.

    This also stops gRPC from taking over a Unix socket that is in use.
    """
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(address.removeprefix("unix:")) == 0:
                raise OSError(0, "Address already in use")
        return
    host, port = split_address(address)
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((host, port))


def method_of(
    stub: Callable[[grpc.aio.Channel], object], channel: grpc.aio.Channel, name: str
) -> Any:
    """Return the stub's method `name`.

    Raises Failure if the channel is closed, because creating a stub on it would abort the process.
    """
    if channel.get_state() == grpc.ChannelConnectivity.SHUTDOWN:
        raise Failure(REASON_UNAVAILABLE, "the connection to the control plane has just ended")
    return getattr(stub(channel), name)
