"""The interface that an engine author implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load, Profile


class Report(Protocol):
    """Reports an engine's state to all control plane replicas.

    Use it on the event loop's thread.
    """

    def profile(self, profile: Profile) -> None:
        """Report a change of models, limits or abilities."""

    def health(self, trouble: str, frozen: bool = False) -> None:
        """Report why the engine is unhealthy, or "" once it has recovered.

        Running attempts continue. If `frozen` is set, they move to other engines where possible.
        """

    def load(self, load: Load) -> None:
        """Report the engine's load, as it measures it."""

    def stored(self, hashes: Iterable[int], rank: int = 0) -> None:
        """Report these `Attempt.prefix_hashes` as cached. Requires `Abilities.reports_cache`."""

    def evicted(self, hashes: Iterable[int], rank: int = 0) -> None:
        """Report these prefix hashes as no longer cached."""

    def holds(self, state_key: str, owner: str = "") -> None:
        """Route requests that refer to `state_key` (a previous_response_id) to this engine.

        Set `owner` to the creating attempt's `Start.caller` to keep other callers from using it.
        """


class Engine(ABC):
    """The base class for engines. Only `describe` and `generate` are required."""

    # Whether the weights live in another process, as they do behind a sidecar. If so, the weights
    # version and a pause survive a restart of this process. A drain always does.
    external_weights = False

    @abstractmethod
    async def describe(self) -> Profile:
        """Return the engine's profile once it is ready to serve. Called once, before attaching.

        Settings such as --name and --role override the profile.
        """

    @abstractmethod
    async def generate(self, attempt: Attempt) -> None:
        """Serve one attempt. Runs in its own task, which is cancelled if the client disconnects.

        Returning completes the attempt. Raise Failure to reject or fail it. Any other exception
        counts as an engine fault, and the request is retried on another engine.
        """

    async def watch(self, report: Report) -> None:  # noqa: B027
        """Report state changes, as a background task.

        It starts after `describe` and before the first attempt, and is cancelled at shutdown.
        """

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        """Free the KV of a prefill leg, and return whether it was freed.

        Called once per `Attempt.hold`: when the decode leg no longer needs the KV, when the request
        or the link ends, or at expiry. `picked_up` is True if the decode leg got far enough to have
        fetched the KV.
        """
        return picked_up

    async def check(self) -> None:
        """Health check: generate a token, or raise Failure. By default, `generate` is used."""
        raise NotImplementedError

    async def clear_cache(self) -> None:
        """Empty the prefix cache."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot clear its cache")

    async def clear_weights(self) -> None:
        """Unload the weights. No attempt is running, and none starts until they are reloaded."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot unload its weights")

    async def update_weights(self, source: str) -> None:
        """Load weights from `source`, or from the current source if it is "".

        No attempt is running. Raise Failure with REASON_UNSUPPORTED or REASON_INVALID_REQUEST if
        the weights are unchanged. After any other error they are considered unloaded.
        """
        raise Failure(REASON_UNSUPPORTED, "this engine cannot reload its weights")

    async def refresh_profile(self) -> None:  # noqa: B027
        """Report the profile if it may be stale. Called before a command sets a weights version."""

    async def load_adapter(self, name: str, source: str) -> None:
        """Load a LoRA adapter, and report a profile that lists it before returning."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot load adapters")

    async def unload_adapter(self, name: str) -> None:
        """Unload a LoRA adapter, and report a profile without it before returning."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot unload adapters")

    async def configure_shards(self, shards: Shards) -> None:
        """Pass shard settings on to FastDeploy's scheduler."""
        raise Failure(REASON_UNSUPPORTED, "only FastDeploy engines have scheduler shards")

    async def close(self) -> None:  # noqa: B027
        """Free the engine's resources. Called last, even if `describe` failed or was cancelled."""
