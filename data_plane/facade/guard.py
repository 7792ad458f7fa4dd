"""Authorization for HTTP routes. Each check raises Failure, and runs before the body is read."""

import contextlib
import ipaddress

from starlette.types import Scope

from data_plane.access.callers import ANONYMOUS
from data_plane.access.keys import Access
from data_plane.apis.errors import refusal
from data_plane.contract.failure import Failure, StartupError
from data_plane.facade.browsers import refuse_other_names, refuse_other_sites, refuse_unlisted_pages
from data_plane.facade.cors import origins_of
from data_plane.facade.incoming import Headers, headers_of, secret_in, secret_of
from data_plane.facade.settings import FacadeSettings


class Guard:
    def __init__(self, access: Access, settings: FacadeSettings) -> None:
        """Raises StartupError for an invalid --allow-origin or --allow-register."""
        self.access = access
        self._origins = frozenset(origins_of(settings.allow_origin))
        try:
            self._networks = [
                ipaddress.ip_network(each, strict=False) for each in settings.allow_register
            ]
        except ValueError as problem:
            raise StartupError(f"--allow-register: {problem}; write it as 10.0.0.0/8") from None

    def client(self, scope: Scope) -> str:
        """Return the caller's API key. A facade without keys lets the control plane check it."""
        return self.client_with(scope, headers_of(scope))

    def client_with(self, scope: Scope, headers: Headers) -> str:
        key = secret_in(headers)
        if self.access.client(key) is ANONYMOUS:
            refuse_unlisted_pages(scope, headers, self._origins)
        return key

    def client_or_admin(self, scope: Scope) -> None:
        if self.access.settings.admin_secret:
            with contextlib.suppress(Failure):
                self.access.admin(secret_of(scope))
                return
        self.client(scope)

    def admin(self, scope: Scope) -> str:
        """Check and return the admin secret, which the route forwards to AdminService."""
        refuse_other_sites(headers := headers_of(scope))
        if not self.access.settings.admin_secret:
            refuse_other_names(scope, headers)
        secret = secret_in(headers)
        self.access.admin(secret)
        return secret

    def registrant(self, scope: Scope) -> None:
        """Authorize by source address, because FastDeploy's engines cannot send a secret."""
        if not self._networks:
            raise refusal(403, "registration is off; start the router with --allow-register CIDR")
        refuse_other_sites(headers := headers_of(scope))
        refuse_other_names(scope, headers)
        caller = ipaddress.ip_address(scope["client"][0])
        caller = getattr(caller, "ipv4_mapped", None) or caller
        if not any(caller in network for network in self._networks):
            raise refusal(403, f"{caller} is in none of the networks of --allow-register")
