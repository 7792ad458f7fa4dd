"""InferenceService as in-process calls, used by the gRPC handlers and by `serve`'s facade."""

from control_plane.plane import ControlPlane
from control_plane.services.adapter_access import check_adapters
from control_plane.services.responses import DirectResponses
from data_plane.access.callers import ANONYMOUS, Caller
from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink, RequestHandle
from data_plane.contract.requests import cache_salted_body
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request


class DirectInference:
    def __init__(self, plane: ControlPlane, access: Access, responses: DirectResponses) -> None:
        self.plane = plane
        self.access = access
        self.responses = responses

    def start(
        self, request: Request, api_key: str, sink: ClientSink, was_admitted: bool = False
    ) -> RequestHandle:
        try:
            caller = self.access.client(api_key)
            if caller.models is not None:
                check_adapters(request, caller.models)
        except Failure as failure:
            self.refused(failure.reason)
            sink.end(failure.end())
            return _Ended()
        self._isolate_cache(request, caller)
        if request.HasField("relay"):
            has_key = caller is not ANONYMOUS
            request.relay.id_key = self.access.sign("response", caller.owner) if has_key else b""
        if request.response_id and caller is not ANONYMOUS:
            self.responses.grants.expect(api_key, caller.owner, request.response_id)
        return self.plane.start(request, sink, caller, was_admitted)

    def _isolate_cache(self, request: Request, caller: Caller) -> None:
        """Salt the request with an HMAC that all replicas derive and no client can compute."""
        if caller.has_private_cache and (body := cache_salted_body(request)) is not None:
            body.cache_salt = self.access.sign("cache", caller.owner, body.cache_salt).hex()[:32]
        request.hide_shared_cache_hits = self.access.has_other_private_team(caller)

    def refused(self, reason: Reason.ValueType) -> None:
        self.plane.refused(reason)

    async def models(self, api_key: str | None = None) -> list[Model]:
        return self.plane.catalog.models(
            ANONYMOUS if api_key is None else self.access.client(api_key)
        )

    async def status(self) -> GetStatusResponse:
        return self.plane.status()


class _Ended:
    """The handle of a request that was rejected before it started."""

    def cancel(self) -> None: ...

    def pause(self) -> None: ...

    def unpause(self) -> None: ...
