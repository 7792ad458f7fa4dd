"""What an engine or a facade tells each replica about its own process."""

from collections.abc import Callable, Hashable

from tokenplane.v1.process_pb2 import ConfigState, ProcessState, ReplicaCard


class Presence:
    def __init__(self, name: str = "") -> None:
        self.state = ProcessState(name=name)
        #: Called when `state` has changed.
        self.on_change: list[Callable[[], None]] = []
        self._cards: dict[Hashable, ReplicaCard] = {}

    def set_config(self, config: ConfigState) -> None:
        self._set(config)

    def met(self, link: Hashable, card: ReplicaCard) -> None:
        self._cards[link] = ReplicaCard.FromString(card.SerializeToString())  # Frees its frame.
        self._set(self.state.config)

    def lost(self, link: Hashable) -> None:
        self._cards.pop(link, None)
        self._set(self.state.config)

    def _set(self, config: ConfigState) -> None:
        state = ProcessState(name=self.state.name, replicas=self._cards.values(), config=config)
        if state != self.state:
            self.state = state
            for callback in self.on_change:
                callback()
