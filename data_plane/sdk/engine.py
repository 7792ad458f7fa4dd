"""What an engine author implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Protocol

from data_plane.contract.failure import Failure
from data_plane.sdk.attempt import Attempt
from tokenplane.v1.engine_pb2 import Shards
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.profile_pb2 import Load, Profile


class Report(Protocol):
    """Takes an engine's state to every control plane. Call it from the event loop's thread."""

    def profile(self, profile: Profile) -> None:
        """The models, limits or abilities have changed."""

    def health(self, trouble: str, frozen: bool = False) -> None:
        """Why the engine cannot work, or "" when it can again.

        Running attempts go on. If it is `frozen`, they move to other engines where they can.
        """

    def load(self, load: Load) -> None:
        """The engine's own measure of its work."""

    def stored(self, hashes: Iterable[int], rank: int = 0) -> None:
        """These of `Attempt.prefix_hashes` are now cached. Needs `Abilities.reports_cache`."""

    def evicted(self, hashes: Iterable[int], rank: int = 0) -> None:
        """These are no longer cached."""

    def holds(self, state_key: str, owner: str = "") -> None:
        """Requests that build on this key (a previous_response_id) must come here.

        With the `Start.caller` of the attempt that made it, other callers cannot use it.
        """


class Engine(ABC):
    """An engine. Only `describe` and `generate` are required."""

    #: Whether the weights live in another process, as they do behind a sidecar. Their version and
    #: a pause then outlast a restart of this one, as a drain always does.
    external_weights = False

    @abstractmethod
    async def describe(self) -> Profile:
        """Say what this engine is, once it is able to work. Called once, before it attaches.

        Settings such as --name and --role override the profile.
        """

    @abstractmethod
    async def generate(self, attempt: Attempt) -> None:
        """Answer one attempt, in a task of its own that is cancelled if the client leaves.

        Returning ends the attempt well. Raise Failure to refuse or fail it; any other exception
        counts as the engine's fault, and the request is tried elsewhere.
        """

    async def watch(self, report: Report) -> None:  # noqa: B027
        """Report changes. Started after `describe` and before any attempt; cancelled at the end."""

    async def release(self, ticket: bytes, picked_up: bool) -> bool:
        """Free the KV of a prefill leg, and say whether it is gone.

        Called once for each `Attempt.hold`: when the decode leg is past needing it, when the
        request or the link ends, or at expiry. `picked_up` says that decode came far enough to
        have fetched it.
        """
        return picked_up

    async def check(self) -> None:
        """Generate a token, or raise Failure. The default asks `generate` for one."""
        raise NotImplementedError

    async def clear_cache(self) -> None:
        """Empty the prefix cache."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot clear its cache")

    async def clear_weights(self) -> None:
        """Unload the weights. No attempt is running, and none starts until they are back."""
        raise Failure(REASON_UNSUPPORTED, "this engine cannot unload its weights")

    async def update_weights(self, source: str) -> None:
        """Load weights from `source`, or from the same place if it is "". No attempt is running.

        Raise Failure with REASON_UNSUPPORTED or REASON_INVALID_REQUEST if nothing was touched.
        After any other error the weights count as out.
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
        """Free what the engine owns. Called last, also if `describe` failed or was cancelled."""
