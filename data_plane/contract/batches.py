"""The limits of batch files, and the interface through which a batch's lines are answered."""

from collections.abc import Collection
from typing import NamedTuple, Protocol

from data_plane.contract.failure import Failure
from tokenplane.v1.batch_pb2 import BatchUsage
from tokenplane.v1.error_pb2 import REASON_TOO_LARGE

MAX_FILE_BYTES = 200 << 20
MAX_LINES = 50_000


class LineReply(NamedTuple):
    """What a line's request would have got as an ordinary unary request."""

    status: int
    #: One JSON value, without a line break.
    body: bytes
    usage: BatchUsage
    #: Set unless the request succeeded.
    failure: Failure | None = None


class Endpoints(Protocol):
    """The APIs that lines can target. To the control plane, their names and bodies are opaque."""

    @property
    def names(self) -> Collection[str]: ...

    def prompt_of(self, endpoint: str, body: bytes) -> tuple[str, bytes]:
        """Return a JSON object's model, and bytes that share a prefix when prompts do."""

    async def answer(self, endpoint: str, body: bytes, api_key: str, request_id: str) -> LineReply:
        """Run a request as background work. Cancelling the call cancels the request."""


def file_too_large() -> Failure:
    limit = f"{MAX_FILE_BYTES >> 20} MB ({MAX_FILE_BYTES:,} bytes)"
    return Failure(REASON_TOO_LARGE, f"the file is over the limit of {limit}; split it", "file")
