"""InferenceService as plain calls: what the gRPC methods and a facade in `serve` use."""

from control_plane.plane import ControlPlane
from control_plane.services.responses import DirectResponses
from data_plane.access.keys import Access
from data_plane.contract.failure import Failure
from data_plane.contract.inference import ClientSink, RequestHandle
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.inference_pb2 import GetStatusResponse
from tokenplane.v1.profile_pb2 import Model
from tokenplane.v1.request_pb2 import Request


class DirectInference:
    def __init__(self, plane: ControlPlane, access: Access) -> None:
        self.plane = plane
        self._access = access
        self.responses = DirectResponses(plane, access, plane.store)

    def start(self, request: Request, api_key: str, sink: ClientSink) -> RequestHandle:
        try:
            caller = self._access.client(api_key)
        except Failure as failure:
            self.refused(failure.reason)
            sink.end(failure.end())
            return _Ended()
        return self.plane.start(request, sink, caller)

    def refused(self, reason: Reason.ValueType) -> None:
        self.plane.refused(reason)

    async def models(self) -> list[Model]:
        return self.plane.registry.models()

    async def status(self) -> GetStatusResponse:
        return self.plane.status()


class _Ended:
    def cancel(self) -> None: ...

    def pause(self) -> None: ...

    def unpause(self) -> None: ...
