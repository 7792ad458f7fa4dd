"""Loads and validates a process's TLS certificates."""

import ssl
from pathlib import Path
from typing import NamedTuple

from data_plane.access.settings import AccessSettings
from data_plane.contract.failure import StartupError


class Certificates(NamedTuple):
    cert: bytes | None
    key: bytes | None
    ca: bytes | None
    client_ca: bytes | None
    # For the HTTP listener. None without a certificate.
    context: ssl.SSLContext | None


def load_certificates(access: AccessSettings) -> Certificates:
    """Load the TLS files. Raises a StartupError that names a missing or invalid one.

    They are validated here because gRPC would accept them and then fail every handshake.
    """
    if bool(access.tls_cert) != bool(access.tls_key):
        raise StartupError("--tls-cert and --tls-key go together; give both")
    if access.tls_client_ca and not access.tls_cert:
        raise StartupError("--tls-client-ca needs --tls-cert and --tls-key")
    context, flag = None, "--tls-cert with --tls-key"
    try:
        cert, key = _read(access.tls_cert), _read(access.tls_key)
        if access.tls_cert:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(access.tls_cert, access.tls_key, password="")
        flag = "--tls-ca"
        if (ca := _read(access.tls_ca)) is not None:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(access.tls_ca)
        flag = "--tls-client-ca"
        if (client_ca := _read(access.tls_client_ca)) is not None and context:
            context.load_verify_locations(access.tls_client_ca)
            context.verify_mode = ssl.CERT_REQUIRED
    except OSError as problem:
        raise StartupError(f"cannot use {flag}: {problem.strerror}; give PEM files") from None
    return Certificates(cert, key, ca, client_ca, context)


def _read(path: str) -> bytes | None:
    return Path(path).read_bytes() if path else None
