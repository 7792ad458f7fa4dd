"""CSRF and DNS rebinding protection for routes that require no secret.

A web page can send a request to any address that its browser reaches, including loopback. It cannot
forge `Origin`, `Host` or `Sec-Fetch-Site`. With DNS rebinding, a site resolves its own name to
127.0.0.1 so that its requests count as same-origin. Only the name in `Host` reveals that.
"""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.types import Scope

from data_plane.access.addresses import is_loopback
from data_plane.apis.errors import refusal
from data_plane.facade.incoming import Headers, header

_BROWSER_HEADERS = frozenset((b"origin", b"referer", b"sec-fetch-site"))
# Other schemes belong to installed programs, such as desktop apps and browser extensions.
_PAGE_SCHEMES = ("http", "https", "file", "null", "")
# Public DNS has no names under these, so no site can rebind them.
_PRIVATE_SUFFIXES = (".localhost", ".local", ".internal", ".home.arpa")


def refuse_unlisted_pages(scope: Scope, headers: Headers, allowed: Collection[str]) -> None:
    """Refuse a page's call to a keyless inference route, unless its origin is in `allowed`.

    A foreign `Host` alone is not refused, since reverse proxies pass on their own.
    """
    if "*" in allowed:
        return
    if _BROWSER_HEADERS.isdisjoint(headers):
        # Browsers send `Origin` with every other method.
        if scope["method"] not in ("GET", "HEAD") or not _may_be_rebound(scope, headers):
            return
        origin = f"http://{header(headers, b'host').lower()}"
    else:
        origin = _page_origin(headers)
        if origin.partition("://")[0] not in _PAGE_SCHEMES or _is_own_page(scope, headers, origin):
            return
    if origin not in allowed:
        advice = "name its origin with --allow-origin, or set --api-key"
        raise refusal(403, f"a web page of another site may not call this router; {advice}")


def refuse_other_sites(headers: Headers) -> None:
    """Refuse a cross-origin browser request, even from another port on the same host."""
    if _is_cross_origin(headers):
        raise refusal(403, "a page of another site may not call this route")


def refuse_other_names(scope: Scope, headers: Headers) -> None:
    """Refuse a loopback connection whose `Host` is not a loopback name."""
    if _has_foreign_host(scope, headers):
        raise refusal(403, "call this route as localhost or 127.0.0.1, or set --admin-secret")


def _is_own_page(scope: Scope, headers: Headers, origin: str) -> bool:
    if _is_cross_origin(headers):
        return False
    # A page behind a TLS proxy. A rebound name would not match the proxy's certificate.
    is_proxied = origin.startswith("https://") and b"sec-fetch-site" in headers
    if is_proxied and header(headers, b"sec-fetch-site") == "same-origin":
        return True
    return not _has_foreign_host(scope, headers)


def _is_cross_origin(headers: Headers) -> bool:
    if site := header(headers, b"sec-fetch-site"):  # Sent only to localhost and over TLS.
        return site not in ("same-origin", "none")
    origin = _page_origin(headers)
    return bool(origin) and origin.partition("://")[2] != header(headers, b"host").lower()


def _page_origin(headers: Headers) -> str:
    page = header(headers, b"origin") or header(headers, b"referer")
    return "/".join(page.lower().split("/", 3)[:3])


def _has_foreign_host(scope: Scope, headers: Headers) -> bool:
    name, _ = _host_of(headers)
    return _is_on_loopback(scope) and bool(name) and not is_loopback(name)


def _may_be_rebound(scope: Scope, headers: Headers) -> bool:
    """Whether `Host` is a public DNS name with this server's port, which no proxy would have."""
    name, port = _host_of(headers)
    if not _is_on_loopback(scope) or port != scope["server"][1]:
        return False
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return "." in name and not name.endswith(_PRIVATE_SUFFIXES)
    return False


def _is_on_loopback(scope: Scope) -> bool:
    return is_loopback((scope.get("server") or [""])[0].removeprefix("::ffff:"))


def _host_of(headers: Headers) -> tuple[str, int]:
    try:
        host = urlsplit("//" + header(headers, b"host"))
        return host.hostname or "", host.port or 80
    except ValueError:
        return "?", 0
