"""FastDeploy."""

from data_plane.sidecar.engines.dialect import DialectSpec
from data_plane.sidecar.engines.fastdeploy.commands import FastDeployCommands
from data_plane.sidecar.engines.fastdeploy.continuation import (
    FastDeployContinuation,
    FastDeployTokenizer,
)
from data_plane.sidecar.engines.fastdeploy.discovery import FastDeployDiscovery, FastDeployLoad
from data_plane.sidecar.engines.fastdeploy.formats import FastDeployReplies, FastDeployRequests
from data_plane.sidecar.engines.fastdeploy.handoff import FastDeployHandOff

SPEC = DialectSpec(
    "fastdeploy",
    discovery=FastDeployDiscovery,
    load=FastDeployLoad,
    commands=FastDeployCommands,
    tokenizer=FastDeployTokenizer,
    requests=FastDeployRequests,
    replies=FastDeployReplies,
    continuation=FastDeployContinuation,
    handoff=FastDeployHandOff,
)
