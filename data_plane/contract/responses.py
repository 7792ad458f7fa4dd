"""The interface to the Responses API's stored responses."""

from typing import Protocol

from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import REASON_NOT_FOUND
from tokenplane.v1.profile_pb2 import Abilities, Model
from tokenplane.v1.response_pb2 import StoredResponse


class Responses(Protocol):
    """The facade's view of ResponseService. Every method raises Failure for an invalid API key."""

    async def put(self, api_key: str, response: StoredResponse) -> None: ...

    async def get(self, api_key: str, id: str) -> StoredResponse | None:
        """Return a stored or still running response, or None."""

    async def delete(self, api_key: str, id: str) -> bool:
        """Delete a response. Return whether it was stored."""

    async def cancel(self, api_key: str, id: str) -> bool:
        """Cancel a response. Return whether it was running."""


def stores_responses(abilities: Abilities, model: Model) -> bool:
    """Whether an engine can store a model's responses itself."""
    return "/v1/responses" in abilities.relay_paths and not model.stores_no_responses


def no_such_response(id: str, param: str = "") -> Failure:
    message = f"no response {id[:100]!r} is stored for this key; it may have expired"
    return Failure(REASON_NOT_FOUND, message, param)
