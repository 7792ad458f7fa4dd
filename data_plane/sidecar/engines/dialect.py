"""A dialect: the set of parts through which the sidecar talks to one engine."""

from dataclasses import dataclass

from data_plane.sidecar.handoff.support import HandOff
from data_plane.sidecar.parts.commands import Commands
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.discovery import Discovery
from data_plane.sidecar.parts.load import LoadReader
from data_plane.sidecar.parts.replies import ReplyFormat
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.client import Upstream


@dataclass(frozen=True)
class DialectSpec:
    """The classes of one kind of engine's parts."""

    #: The value of --dialect.
    name: str
    discovery: type[Discovery] = Discovery
    load: type[LoadReader] = LoadReader
    commands: type[Commands] = Commands
    tokenizer: type[Tokenizer] = Tokenizer
    requests: type[RequestFormat] = RequestFormat
    replies: type[ReplyFormat] = ReplyFormat
    continuation: type[Continuation] = Continuation
    handoff: type[HandOff] = HandOff


class Dialect:
    """The parts for one running engine. They are rebuilt when the engine is discovered again."""

    def __init__(self, spec: DialectSpec, upstream: Upstream) -> None:
        self.name, self.upstream = spec.name, upstream
        self.discovery = discovery = spec.discovery(upstream, spec.name)
        self.load = spec.load(discovery)
        self.commands = spec.commands(discovery)
        self.tokenizer = spec.tokenizer(discovery)
        self.requests = spec.requests(discovery, self.tokenizer)
        self.replies = spec.replies(discovery)
        self.continuation = spec.continuation(discovery)
        self.handoff = spec.handoff(discovery, self.requests, self.replies)
