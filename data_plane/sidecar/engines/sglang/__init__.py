"""SGLang."""

from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.engines.sglang.commands import SglangCommands
from data_plane.sidecar.engines.sglang.continuation import SglangContinuation, SglangTokenizer
from data_plane.sidecar.engines.sglang.discovery import SglangDiscovery, SglangLoad
from data_plane.sidecar.engines.sglang.formats import SglangReplies, SglangRequests
from data_plane.sidecar.handoff.bootstrap import Bootstrap
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.handoff.support import HandOff


class SglangHandOff(HandOff):
    connectors = (Bootstrap, KvConnector)


SPEC = DialectSpec(
    "sglang",
    discovery=SglangDiscovery,
    load=SglangLoad,
    commands=SglangCommands,
    tokenizer=SglangTokenizer,
    requests=SglangRequests,
    replies=SglangReplies,
    continuation=SglangContinuation,
    handoff=SglangHandOff,
)
