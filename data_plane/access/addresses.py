"""Tells the addresses on this machine from those that a network can reach."""

import ipaddress
from urllib.parse import urlsplit


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def is_secure_url(url: str) -> bool:
    """Whether nobody on the network can alter what `url` returns. Raises ValueError."""
    scheme, host = urlsplit(url).scheme, urlsplit(url).hostname or ""
    return bool(host) and (scheme == "https" or (scheme == "http" and is_loopback(host)))
