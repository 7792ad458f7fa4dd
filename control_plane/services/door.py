"""What a request must pass on its way in over gRPC: the limits on its size, items and memory."""

import logging
from collections.abc import Iterable

from google.protobuf.descriptor import Descriptor

from data_plane.codec.limits import PARSING_COPIES, Tally
from data_plane.contract.forwarding import forwarded_names
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from tokenplane.v1.request_pb2 import Request

log = logging.getLogger("tokenplane.control")


class Door:
    def __init__(self, process: ProcessSettings, budget: Budget, forward: Iterable[str]) -> None:
        self.max_body_bytes = process.max_body_bytes
        self.budget = budget
        #: The headers that may reach an engine.
        self.forwarded = forwarded_names(forward)
        self._has_warned = False

    def drop_other_headers(self, request: Request) -> None:
        """Any client can call as a facade does."""
        for name in request.forwarded_headers.keys() - self.forwarded:
            del request.forwarded_headers[name]
            if not self._has_warned:
                self._has_warned = True
                log.warning("dropped the header %r: give --forward-header here too", name[:100])


def parsing_bytes(data: bytes, kind: Descriptor) -> int:
    """The memory that a large message takes while it is read. Raises Failure for too many items."""
    (tally := Tally()).add_protobuf(memoryview(data), kind)
    return PARSING_COPIES * len(data) + tally.extra_bytes
