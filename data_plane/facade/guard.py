"""Authorization for HTTP routes. Each check raises Failure, and runs before the body is read."""

import ipaddress

from starlette.types import Scope

from data_plane.access.callers import ANONYMOUS
from data_plane.access.generated import ADMIN_SECRET, find_generated
from data_plane.access.keys import Access, matches
from data_plane.apis.errors import refusal
from data_plane.contract.failure import Failure, StartupError
from data_plane.facade.browsers import refuse_other_names, refuse_other_sites, refuse_unlisted_pages
from data_plane.facade.cors import origins_of
from data_plane.facade.incoming import Headers, headers_of, secret_in, secret_of
from data_plane.facade.settings import FacadeSettings

# The key in an ASGI scope for the failure of `Guard.resolve`.
_REFUSAL = "tokenplane.refusal"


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

    async def resolve(self, scope: Scope) -> None:
        """Look up an issued key or a JWT. A refusal is left for the routes that need a key."""
        try:
            await self.access.resolve(secret_of(scope))
        except Failure as failure:
            scope[_REFUSAL] = failure.reason, failure.message

    def client(self, scope: Scope) -> str:
        """Return the caller's API key, which the control plane checks again."""
        return self.client_with(scope, headers_of(scope))

    def client_with(self, scope: Scope, headers: Headers) -> str:
        if _REFUSAL in scope:
            raise Failure(*scope[_REFUSAL])
        key = secret_in(headers)
        if self.access.client(key) is ANONYMOUS:
            refuse_unlisted_pages(scope, headers, self._origins)
        return key

    def client_or_admin(self, scope: Scope) -> None:
        expected = (settings := self.access.settings).admin_secret
        if not expected and self.access.requires_key:  # A facade that uses its router's secret.
            expected = find_generated(ADMIN_SECRET, settings.state_dir)
        if not (expected and matches(expected, secret_of(scope))):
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
