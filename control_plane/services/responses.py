"""ResponseService, for stored Responses API objects: in-process calls and gRPC handlers."""

import time

from control_plane.jobs.job import Job
from control_plane.plane import ControlPlane
from control_plane.services.handlers import Context
from control_plane.services.keys.grants import Grants
from control_plane.services.replicas.deletion import Deleter
from control_plane.store.responses.copies import ResponseCopies
from data_plane.access.keys import Access, secret_in
from data_plane.contract.failure import Failure
from data_plane.contract.names import MAX_NAME_CHARACTERS
from data_plane.contract.responses import no_such_response
from tokenplane.v1.error_pb2 import REASON_CANCELLED
from tokenplane.v1.response_pb2 import ResponseDone, ResponseName, StoredResponse


class DirectResponses:
    def __init__(
        self, plane: ControlPlane, access: Access, copies: ResponseCopies, deleter: Deleter
    ) -> None:
        self._plane, self._access, self._copies, self._deleter = plane, access, copies, deleter
        self.grants = Grants(plane.clock)
        plane.observers.append(self.grants)

    def check_secret(self, api_key: str) -> None:
        """Authenticate a gRPC call before it is read. Each method checks the key again."""
        if not self.grants.has_any(api_key):
            self._access.client(api_key)

    async def put(self, api_key: str, response: StoredResponse) -> None:
        owner = self.grants.take(api_key, response.id) or self._owner(api_key)
        if not 0 < len(response.id) <= MAX_NAME_CHARACTERS:
            raise Failure.invalid(
                f"a response's id has 1 to {MAX_NAME_CHARACTERS} characters", "id"
            )
        await self._copies.put(owner, response)

    async def get(self, api_key: str, id: str) -> StoredResponse | None:
        try:
            if found := await self._copies.get((self._owner(api_key), id)):
                return found
        except Failure:
            if self._running(api_key, id) is None:
                raise
        if (job := self._running(api_key, id)) is None:
            return None
        age = self._plane.clock.now() - job.arrived_at
        return StoredResponse(id=id, model=job.model, age=age)

    async def delete(self, api_key: str, id: str) -> bool:
        return await self._deleter.delete(self._owner(api_key), id)

    async def cancel(self, api_key: str, id: str) -> bool:
        if job := self._running(api_key, id):
            job.fail(Failure(REASON_CANCELLED, "the response was cancelled"))
        return job is not None

    def _owner(self, api_key: str) -> str:
        return self._access.client(api_key).owner

    def _running(self, api_key: str, id: str) -> Job | None:
        owner, job = self._owner(api_key), self._plane.responses.get(id)
        return job if job and job.caller.owner == owner else None


class ResponseService:
    def __init__(self, responses: DirectResponses) -> None:
        self._responses = responses

    async def put_response(self, response: StoredResponse, context: Context) -> ResponseDone:
        response.copied_at = time.time()
        await self._responses.put(_key_of(context), response)
        return ResponseDone()

    async def get_response(self, name: ResponseName, context: Context) -> StoredResponse:
        if (found := await self._responses.get(_key_of(context), name.id)) is None:
            raise no_such_response(name.id)
        return found

    async def delete_response(self, name: ResponseName, context: Context) -> ResponseDone:
        if not await self._responses.delete(_key_of(context), name.id):
            raise no_such_response(name.id)
        return ResponseDone()

    async def cancel_response(self, name: ResponseName, context: Context) -> ResponseDone:
        if not await self._responses.cancel(_key_of(context), name.id):
            raise no_such_response(name.id)
        return ResponseDone()


def _key_of(context: Context) -> str:
    return secret_in(context.invocation_metadata())
