"""An engine's state, and its replication to every control plane replica.

The engine is the source of truth for its profile, condition, load and cached prefixes. A new link
gets all of it in its hello and first heartbeat, and only changes after that. The engine also
forwards what replicas learn about poison requests, so they need no direct connection for it.
"""

import logging
import time
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Iterable

from data_plane.contract.load import has_advanced
from data_plane.contract.names import rename_models
from data_plane.contract.poison import PoisonTable
from data_plane.contract.weights import base_identities, weights_versions
from data_plane.sdk.heartbeats import HeartbeatSender
from data_plane.sdk.history import History
from data_plane.sdk.label import Label
from data_plane.sdk.settings import LinkSettings
from data_plane.wire.presence import Presence
from data_plane.wire.steps import PROTOCOL_VERSION
from data_plane.wire.version import WIRE_VERSION
from tokenplane.v1.engine_pb2 import AttachRequest, Heartbeat, Hello
from tokenplane.v1.poison_pb2 import PoisonRequest
from tokenplane.v1.profile_pb2 import Condition, Load, Profile, Role

log = logging.getLogger("tokenplane.engine")

# Keep 2 MB of recent prompts' hashes. Each prompt's overhead counts as 12 more hashes.
_MAX_SENT_HASHES, _PROMPT_OVERHEAD = 262_144, 12
_MAX_STATE_KEYS = 4096


class EngineState:
    """Implements the `Report` that is passed to `Engine.watch`."""

    def __init__(
        self, settings: LinkSettings, name: str, profile: Profile, presence: Presence | None = None
    ) -> None:
        self.senders: list[HeartbeatSender] = []
        self.history = History(self.senders)
        #: Whether any replica has ever welcomed the engine.
        self.has_attached = False
        self.condition = Condition()
        # The weights version set by a command. It overrides the setting and the profile.
        self.label: Label | None = None
        # Called when a new profile changes the data that is saved with the label.
        self.on_label_change: Callable[[], None] = lambda: None
        self.started_with = ""
        self._own_profile = profile
        self._settings = settings
        self._name = name
        self._load = Load()
        # Per rank, the hashes that the engine reported as cached, in LRU order.
        self._cache: defaultdict[int, dict[int, None]] = defaultdict(dict)
        # The rank and hashes of recent prompts: the cache estimate if the engine reports none.
        self._prompts: deque[tuple[int, array[int]]] = deque()
        self._prompts_size = 0
        #: The owner of each state key.
        self._state_keys: dict[str, str] = {}
        self._poison = PoisonTable(time.monotonic)
        self._is_exact = profile.abilities.reports_cache
        self.profile(profile)
        self.presence = presence = presence or Presence()
        presence.on_change.append(lambda: self._report_now(Heartbeat(process=presence.state)))

    def add_link(self, sender: HeartbeatSender) -> AttachRequest:
        """Register a new link and return its hello. Its first heartbeat carries the other state."""
        sender.pending = Heartbeat(
            load=self._load,
            state_keys=self._state_keys,
            state_owners=self._state_keys,
            poison=self._poison.entries(),
        )
        for rank, hashes in (*self._cache.items(), *self._prompts):
            stored = sender.cache[rank]
            for each in hashes:
                stored.pop(each, None)
                stored[each] = True
        self.senders.append(sender)
        return AttachRequest(
            hello=Hello(
                protocol_version=PROTOCOL_VERSION,
                profile=self.current,
                is_at_work=bool(self.history),
                confirms_trials=True,
                wire_version=WIRE_VERSION,
            ),
            heartbeat=Heartbeat(condition=self.condition),
        )

    # The `Report` interface

    def profile(self, profile: Profile) -> None:
        settings, current = self._settings, Profile()
        current.CopyFrom(profile)
        current.name = self._name
        current.capacity = settings.capacity or profile.capacity
        current.kv_memory_tokens = settings.kv_memory_tokens or profile.kv_memory_tokens
        device_tokens = profile.kv_device_tokens or profile.kv_memory_tokens
        current.kv_device_tokens = device_tokens if device_tokens < current.kv_memory_tokens else 0
        current.kv_group = settings.kv_group or profile.kv_group
        if settings.role:
            current.role = Role.Value(f"ROLE_{settings.role.upper()}")
        self._follow_weights(profile)
        current.weights_version = self.started_with if self.label is None else self.label.version
        rename_models(current, settings.served_model_name)
        self._own_profile = profile
        versions = weights_versions(current)
        self._versions = {x.local_name or x.name: versions[x.name] for x in current.models}
        # The profile that is sent to the replicas, with the settings applied.
        self.current = current
        if current.abilities.reports_cache != self._is_exact:
            # Do not mix cache estimates with exact reports.
            self._is_exact = current.abilities.reports_cache
            self.cache_cleared()
        self._report_now(Heartbeat(profile=current))

    def health(self, trouble: str, frozen: bool = False) -> None:
        trouble = trouble[:1000].encode(errors="replace").decode()
        self.set_condition(trouble=trouble, frozen=frozen and bool(trouble))

    def load(self, load: Load) -> None:
        is_urgent = load.saturated_at != self._load.saturated_at or has_advanced(self._load, load)
        self._load = load
        for sender in self.senders:
            sender.pending.load.CopyFrom(load)
            if is_urgent:
                sender.beat()

    def stored(self, hashes: Iterable[int], rank: int = 0) -> None:
        fresh, cache = dict.fromkeys(hashes, True), self._cache[rank]
        for each in fresh:
            cache.pop(each, None)
            cache[each] = None
        self._report_cache(fresh, rank)

    def evicted(self, hashes: Iterable[int], rank: int = 0) -> None:
        gone, cache = dict.fromkeys(hashes, False), self._cache[rank]
        for each in gone:
            cache.pop(each, None)
        self._report_cache(gone, rank)

    def holds(self, state_key: str, owner: str = "") -> None:
        self._state_keys[state_key] = owner
        if len(self._state_keys) > _MAX_STATE_KEYS:
            del self._state_keys[next(iter(self._state_keys))]
        self._report_now(Heartbeat(state_keys=[state_key], state_owners={state_key: owner}))

    # State that the SDK itself reports

    def set_condition(self, **fields: bool | str) -> None:
        if any(getattr(self.condition, name) != value for name, value in fields.items()):
            for name, value in fields.items():
                setattr(self.condition, name, value)
            self._report_now(Heartbeat(condition=self.condition))

    def record_prompt(self, hashes: list[int], rank: int, known_to: HeartbeatSender) -> None:
        """Record a prompt for the cache estimate, and report it to the other replicas."""
        self._prompts.append((rank, array("Q", hashes)))
        self._prompts_size += len(hashes) + _PROMPT_OVERHEAD
        while self._prompts_size > _MAX_SENT_HASHES:
            self._prompts_size -= len(self._prompts.popleft()[1]) + _PROMPT_OVERHEAD
        if len(self.senders) > 1:
            self._report_cache(dict.fromkeys(hashes, True), rank, exclude=known_to)

    def merge_poison(self, entries: Iterable[PoisonRequest]) -> None:
        """Merge a replica's poison entries, and forward the new ones to all replicas."""
        if updated := self._poison.merge(entries):
            for sender in self.senders:
                sender.pending.poison.extend(updated)
                sender.beat()

    def configure(self, settings: LinkSettings) -> None:
        self._settings = settings
        self.profile(self._own_profile)

    def set_label(self, label: Label) -> None:
        self.label = label
        self.profile(self._own_profile)

    def set_version(self, version: str, *, pushed: bool) -> None:
        """Label the weights that the engine has now."""
        self.set_label(Label.of(version, self._own_profile, pushed=pushed))

    def weights_version(self, local_name: str) -> str:
        return self._versions.get(local_name, self.current.weights_version)

    def cache_cleared(self) -> None:
        self._cache.clear()
        self._prompts.clear()
        self._prompts_size = 0
        for sender in self.senders:
            sender.cache.clear()
            sender.pending.cache.cleared = True
            sender.beat()

    def _follow_weights(self, profile: Profile) -> None:
        """Drop the label and the cache estimates if `profile` reports different weights."""
        old, new = base_identities(self._own_profile), base_identities(profile)
        if not self._is_exact and any(old[name] != new[name] for name in old.keys() & new.keys()):
            self.cache_cleared()
        label, started_with = self.label, self.started_with
        self.started_with = self._settings.weights_version or profile.weights_version
        if label is None:
            return
        self.label = label.checked_against(profile)
        if self.label is None:
            log.info("%s no longer has the weights of version %r", self._name, label.version)
        if (self.label, self.started_with) != (label, started_with):
            self.on_label_change()

    def _report_cache(
        self, changes: dict[int, bool], rank: int, exclude: HeartbeatSender | None = None
    ) -> None:
        for sender in self.senders:
            if sender is not exclude and changes:
                sender.cache[rank].update(changes)
                sender.beat_soon()

    def _report_now(self, changes: Heartbeat) -> None:
        for sender in self.senders:
            for field, _ in changes.ListFields():
                if field.message_type:  # Replace a pending profile or condition instead of merging.
                    sender.pending.ClearField(field.name)  # type: ignore[arg-type]
            sender.pending.MergeFrom(changes)
            sender.beat()
