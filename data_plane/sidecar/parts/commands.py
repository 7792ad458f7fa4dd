"""Commands: operator actions, carried out through an engine's admin routes.

A command can fail in two ways, and the failure's reason tells the SDK which. UNSUPPORTED and
INVALID_REQUEST mean that the engine rejected the command, is unchanged, and keeps serving. Any
other reason means that the command may have stopped halfway, so the weights count as unloaded.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.sidecar.parts.discovery import Part
from data_plane.sidecar.upstream.client import Route, is_auth_error
from data_plane.sidecar.upstream.exchange import Unreachable
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_ENGINE_FAILED, REASON_UNSUPPORTED

# FastAPI's message for a route that does not exist. A 404 from an existing route has another one.
_NO_SUCH_ROUTE = "Not Found"


class Commands(Part):
    """Every command is unsupported until a subclass overrides it."""

    async def clear_cache(self) -> None:
        raise self._unsupported("clear its cache")

    async def clear_weights(self) -> None:
        raise self._unsupported("unload its weights")

    async def update_weights(self, source: str) -> None:
        raise self._unsupported("reload its weights")

    async def configure_shards(self, shards: Shards) -> None:
        raise self._unsupported("shard its scheduler, as FastDeploy does")

    async def load_adapter(self, name: str, source: str) -> None:
        raise self._unsupported("load adapters")

    async def unload_adapter(self, name: str) -> None:
        raise self._unsupported("unload adapters")

    def _unsupported(self, what: str) -> Failure:
        return Failure(REASON_UNSUPPORTED, f"this engine ({self.discovery.dialect}) cannot {what}")

    async def _post(self, path: Route, body: Object | None = None, needs: str = "") -> bytes:
        """Call an admin route. `needs` names the engine option that enables the route, if any."""
        try:
            return await self.upstream.post(path, body, self.upstream.admin_headers)
        except Failure as failure:
            raise self._command_failure(path, failure, needs) from None

    async def _post_adapter(self, path: str, body: Object, needs: str) -> None:
        """Load or unload an adapter. A bad name or path is a rejection, not an engine failure."""
        try:
            await self.upstream.post(path, body, self.upstream.admin_headers)
        except Failure as failure:
            http = failure.http
            is_rejected = http and http.status in (400, 404) and http.body
            if is_rejected and failure.message != _NO_SUCH_ROUTE:
                raise Failure.invalid(failure.message) from None
            raise self._command_failure(path, failure, needs) from None

    def _command_failure(self, path: Route, failure: Failure, needs: str = "") -> Failure:
        """Classify a failed HTTP request as a rejection or as a partly executed command."""
        if is_auth_error(failure):
            return Failure.invalid(
                f"the engine refuses {path}: {failure.message.rstrip('.')}. "
                "Give the sidecar the engine's admin key with --upstream-admin-key"
            )
        if isinstance(failure, Unreachable):
            return Failure.invalid(f"{path} was not sent: {failure.message}")
        if needs and failure.reason == REASON_UNSUPPORTED:
            return self._unsupported(f"serve {path} without {needs}")
        # Even a 4xx may come after the engine has modified its weights.
        return Failure(REASON_ENGINE_FAILED, f"{path} failed: {failure.message}")


@contextmanager
def weights_touched() -> Iterator[None]:
    """Report any failure in the block as ENGINE_FAILED: an earlier step has changed the engine."""
    try:
        yield
    except Failure as failure:
        raise Failure(REASON_ENGINE_FAILED, failure.message) from None
