"""The wire version, which keeps processes of incompatible releases out of one fleet.

Tokenplane's own processes (sidecars, facades and replicas) are upgraded together, so they may
depend on each other's behavior beyond what the protos document. Each sends WIRE_VERSION when it
connects, and refuses a peer that sends another. Third-party engines and gRPC clients send none,
and get the documented contract.
"""

from data_plane.contract.failure import Failure

#: Increase this when a process would misbehave beside a peer of the previous release.
WIRE_VERSION = 2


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
