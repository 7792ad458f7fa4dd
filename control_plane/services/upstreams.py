"""The AdminService RPCs that start and stop sidecars inside this process."""

from typing import Protocol

from control_plane.fleet.processes import Processes
from control_plane.services.handlers import Context
from data_plane.contract.failure import Failure
from tokenplane.v1 import upstream_pb2 as pb
from tokenplane.v1.admin_pb2 import RegisterEngineRequest, RegisterEngineResponse
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED


class Sidecars(Protocol):
    """The in-process sidecars. Each method may raise Failure.

    This is a protocol because sidecars speak HTTP, which the control plane must not import.
    """

    @property
    def may_change(self) -> bool:
        """Whether --allow-register is given."""

    def statuses(self) -> list[pb.UpstreamStatus]: ...

    async def register(self, body: str) -> None: ...

    async def add(self, request: pb.AddUpstreamRequest) -> pb.UpstreamStatus: ...

    async def remove(self, request: pb.RemoveUpstreamRequest) -> pb.UpstreamStatus: ...


class UpstreamService:
    def __init__(self, processes: Processes, sidecars: Sidecars | None) -> None:
        self._processes, self._sidecars = processes, sidecars

    def statuses(self) -> list[pb.UpstreamStatus]:
        return list(map(self._with_replica, self._sidecars.statuses() if self._sidecars else ()))

    async def register_engine(
        self, request: RegisterEngineRequest, _: Context
    ) -> RegisterEngineResponse:
        await self._changeable().register(request.registration_json)
        return RegisterEngineResponse()

    async def add_upstream(
        self, request: pb.AddUpstreamRequest, _: Context
    ) -> pb.AddUpstreamResponse:
        return pb.AddUpstreamResponse(
            upstreams=[self._with_replica(await self._changeable().add(request))]
        )

    async def remove_upstream(
        self, request: pb.RemoveUpstreamRequest, _: Context
    ) -> pb.RemoveUpstreamResponse:
        return pb.RemoveUpstreamResponse(
            upstreams=[self._with_replica(await self._changeable().remove(request))]
        )

    def _changeable(self) -> Sidecars:
        if self._sidecars is None or not self._sidecars.may_change:
            raise Failure(REASON_UNSUPPORTED, "registration is off; see --allow-register")
        return self._sidecars

    def _with_replica(self, status: pb.UpstreamStatus) -> pb.UpstreamStatus:
        status.replica = self._processes.announcement.address
        return status
