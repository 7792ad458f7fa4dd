"""Calling an engine's admin routes, and telling a refusal from a failure halfway.

After a refusal the engine is as it was, and goes on serving. The SDK takes the reasons
UNSUPPORTED and INVALID_REQUEST to mean that. After any other, the weights count as out.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.upstream.client import Route, Upstream, refuses_key
from data_plane.sidecar.upstream.exchange import Unreachable
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED

# What FastAPI says of a route that it lacks. A route that exists has its own words for a 404.
_NO_SUCH_ROUTE = "Not Found"


class Commands:
    def __init__(self, upstream: Upstream, dialect: str) -> None:
        self._upstream = upstream
        self._dialect = dialect

    def cannot(self, what: str) -> Failure:
        return Failure(REASON_UNSUPPORTED, f"this engine ({self._dialect}) cannot {what}")

    async def post(self, path: Route, body: Object | None = None, needs: str = "") -> bytes:
        """`needs` is what turns the route on, if it can be off."""
        try:
            return await self._upstream.post(path, body, self._upstream.admin_headers)
        except Failure as failure:
            raise self.verdict(path, failure, needs) from None

    def verdict(self, path: Route, failure: Failure, needs: str = "") -> Failure:
        """What the failure of an HTTP request means for the command."""
        if refuses_key(failure):
            return Failure.invalid(
                f"the engine refuses {path}: {failure.message.rstrip('.')}. "
                "Give the sidecar the engine's admin key with --upstream-admin-key"
            )
        if isinstance(failure, Unreachable):
            return Failure.invalid(f"{path} was not sent: {failure.message}")
        if needs and failure.reason == REASON_UNSUPPORTED:
            return self.cannot(f"serve {path} without {needs}")
        # Even a 4xx may come after the weights were touched.
        return Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}")

    async def post_adapter(self, path: str, body: Object, needs: str) -> None:
        """Load or unload an adapter. Its errors are the operator's, and leave the engine well."""
        try:
            await self._upstream.post(path, body, self._upstream.admin_headers)
        except Failure as failure:
            http = failure.http
            if (
                http
                and http.status in (400, 404)
                and http.body
                and failure.message != _NO_SUCH_ROUTE
            ):
                raise Failure.invalid(failure.message) from None
            raise self.verdict(path, failure, needs) from None


@contextmanager
def weights_touched() -> Iterator[None]:
    """An earlier step has changed the engine, so a refusal no longer leaves it as it was."""
    try:
        yield
    except Failure as failure:
        raise Failure(REASON_ENGINE_FAILED, failure.message) from None
