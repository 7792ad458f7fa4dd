"""The process state that an engine or facade reports to every replica.

It includes the announcement (`ReplicaCard`) of each replica that the process is connected to, which
is how replicas discover each other.
"""

from collections.abc import Callable, Hashable

from tokenplane.v1.process_pb2 import ConfigState, ProcessState, ReplicaCard


class Presence:
    def __init__(self, name: str = "") -> None:
        self.state = ProcessState(name=name)
        #: Called when `state` has changed.
        self.on_change: list[Callable[[], None]] = []
        self._announcements: dict[Hashable, ReplicaCard] = {}

    def set_config(self, config: ConfigState) -> None:
        self._set(config)

    def replica_connected(self, link: Hashable, announcement: ReplicaCard) -> None:
        # Copy the announcement, so that it does not keep its entire frame in memory.
        self._announcements[link] = ReplicaCard.FromString(announcement.SerializeToString())
        self._set(self.state.config)

    def replica_lost(self, link: Hashable) -> None:
        self._announcements.pop(link, None)
        self._set(self.state.config)

    def _set(self, config: ConfigState) -> None:
        # Sorted, so that all engines report the same bytes, which a replica then reads only once.
        replicas = sorted(self._announcements.values(), key=lambda card: card.id)
        state = ProcessState(name=self.state.name, replicas=replicas, config=config)
        if state != self.state:
            self.state = state
            for callback in self.on_change:
                callback()
