"""Checks on requests that arrive over gRPC: size, item count, memory and forwarded headers."""

import logging
from collections.abc import Iterable

from google.protobuf.descriptor import Descriptor

from data_plane.codec.limits import PARSING_COPIES, Tally
from data_plane.contract.forwarding import forwarded_names
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings
from tokenplane.v1.request_pb2 import Request

log = logging.getLogger("tokenplane.control")


class Ingress:
    def __init__(self, process: ProcessSettings, budget: Budget, forward: Iterable[str]) -> None:
        self.max_body_bytes = process.max_body_bytes
        self.budget = budget
        #: The names of the client headers that may be forwarded to an engine.
        self.forwarded = forwarded_names(forward)
        self._has_warned = False

    def drop_other_headers(self, request: Request) -> None:
        """Remove headers that --forward-header does not allow.

        A facade has filtered them already, but any client can open a Multiplex stream.
        """
        for name in request.forwarded_headers.keys() - self.forwarded:
            del request.forwarded_headers[name]
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "dropped the header %r: give --forward-header to the control plane too",
                    name[:100],
                )


def parsing_bytes(data: bytes, kind: Descriptor) -> int:
    """The peak memory needed to parse a large message. Raises Failure for too many items."""
    (tally := Tally()).add_protobuf(memoryview(data), kind)
    return PARSING_COPIES * len(data) + tally.extra_bytes
