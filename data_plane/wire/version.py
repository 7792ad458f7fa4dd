"""The wire version, which keeps processes of incompatible releases out of one fleet.

Tokenplane's own processes (sidecars, facades and replicas) are upgraded together, so they may
depend on each other's behavior beyond what the protos document. Each sends WIRE_VERSION when it
connects, and refuses a peer that sends another. Third-party engines and gRPC clients send none,
and get the documented contract.
"""

from data_plane.contract.failure import Failure
from tokenplane.v1.engine_pb2 import Hello

#: Increase this when a process would misbehave beside a peer of the previous release.
WIRE_VERSION = 2

# The `Profile.kind` values of the sidecars that were released without a wire version.
_SIDECAR_KINDS = ("fastdeploy", "llamacpp", "ollama", "openai", "outside", "sglang", "vllm")


def incompatible(peer: str, version: int) -> Failure:
    """The error for a peer with another wire version. Releases up to 0.2.0 send none (0)."""
    theirs = f"wire version {version}" if version else "the wire version of 0.2.0 or earlier"
    return Failure.invalid(
        f"{peer} has {theirs}, which is incompatible with wire version {WIRE_VERSION}; "
        "upgrade all Tokenplane processes to the same release"
    )


def check_wire_version(peer: str, version: int) -> None:
    """Raise Failure unless `peer`, such as "the facade", has this process's wire version."""
    if version != WIRE_VERSION:
        raise incompatible(peer, version)


def check_hello(hello: Hello) -> None:
    """Raise Failure if `hello` is from an incompatible release. Third-party engines pass."""
    abilities = hello.profile.abilities
    is_sidecar = (
        hello.profile.kind in _SIDECAR_KINDS
        and abilities.relay_paths
        and abilities.silent_when_plain
    )
    if is_sidecar or hello.wire_version:
        check_wire_version("the sidecar" if is_sidecar else "the engine", hello.wire_version)
