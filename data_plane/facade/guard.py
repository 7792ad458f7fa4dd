"""Who may call which route. Each check raises Failure, and comes before the body is read."""

import contextlib
import ipaddress
from urllib.parse import urlsplit

from starlette.types import Scope

from data_plane.access.keys import Access, is_loopback
from data_plane.apis.errors import refusal
from data_plane.contract.failure import Failure, StartupError
from data_plane.facade.incoming import Headers, header, headers_of, secret_in, secret_of


class Guard:
    def __init__(self, access: Access, allow_register: tuple[str, ...]) -> None:
        self._access = access
        try:
            self._networks = [ipaddress.ip_network(each, strict=False) for each in allow_register]
        except ValueError as problem:
            raise StartupError(f"--allow-register: {problem}; write it as 10.0.0.0/8") from None

    def client(self, scope: Scope) -> str:
        """The caller's key. A facade without keys passes it on for its control plane to check."""
        return self.client_with(headers_of(scope))

    def client_with(self, headers: Headers) -> str:
        key = secret_in(headers)
        self._access.client(key)
        return key

    def client_or_admin(self, scope: Scope) -> None:
        if self._access.settings.admin_secret:
            with contextlib.suppress(Failure):
                self._access.admin(secret_of(scope))
                return
        self.client(scope)

    def admin(self, scope: Scope) -> str:
        """The caller's secret, to be passed on to AdminService."""
        _refuse_other_sites(scope)
        if not self._access.settings.admin_secret:
            _refuse_other_names(scope)
        secret = secret_of(scope)
        self._access.admin(secret)
        return secret

    def registrant(self, scope: Scope) -> None:
        """FastDeploy's engines can show no secret, so their address stands for one."""
        if not self._networks:
            raise refusal(403, "registration is off; start the router with --allow-register CIDR")
        _refuse_other_sites(scope)
        _refuse_other_names(scope)
        caller = ipaddress.ip_address(scope["client"][0])
        caller = getattr(caller, "ipv4_mapped", None) or caller
        if not any(caller in network for network in self._networks):
            raise refusal(403, f"{caller} is in none of the networks of --allow-register")


def _refuse_other_sites(scope: Scope) -> None:
    """Refuse what a browser sends for a page of another origin, even one on another local port."""
    headers = headers_of(scope)
    if site := header(headers, b"sec-fetch-site"):
        foreign = site not in ("same-origin", "none")
    else:  # Browsers send that header only to localhost and over TLS.
        page = header(headers, b"origin") or header(headers, b"referer")
        host = header(headers, b"host")
        foreign = bool(page) and page.partition("://")[2].split("/")[0].lower() != host.lower()
    if foreign:
        raise refusal(403, "a page of another site may not call this route")


def _refuse_other_names(scope: Scope) -> None:
    """A site can point its own name at 127.0.0.1, which makes it the same origin as this server."""
    if not is_loopback(scope["server"][0].removeprefix("::ffff:")):
        return
    try:
        name = urlsplit("//" + header(headers_of(scope), b"host")).hostname
    except ValueError:
        name = "?"
    if name and not is_loopback(name):
        raise refusal(403, "call this route as localhost or 127.0.0.1, or set --admin-secret")
