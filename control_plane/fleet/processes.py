"""What other processes report: their configuration problems, and the replicas that they know.

A `ReplicaCard` is a replica's announcement: its id and address, signed with the admin secret.
Engines and facades pass these on, which is how replicas discover each other. Nearly all of them
report the same list, so each distinct list is read and kept once. Otherwise a rolling restart would
cost each replica the number of engines times the square of the number of replicas.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from weakref import WeakValueDictionary

from data_plane.contract.names import MAX_NAME_CHARACTERS
from tokenplane.v1.overview_pb2 import ConfigProblem
from tokenplane.v1.process_pb2 import ConfigState, ProcessState, ReplicaCard

_MAX_ITEMS = 64
_MAX_ERROR_LENGTH = 1000


class _Announcements(list[ReplicaCard]):
    """A list that can be weakly referenced."""


class Processes:
    """A `source` is the connection that a report came over. The report expires with it."""

    def __init__(self) -> None:
        #: This replica's announcement. It is empty if there is no address, as in a simulation.
        self.announcement = ReplicaCard()
        #: Called when that announcement changes.
        self.on_announcement: list[Callable[[], None]] = []
        #: Called with each new configuration problem.
        self.on_problem: Callable[[ConfigProblem], None] = lambda problem: None
        self._announcements: dict[Hashable, _Announcements] = {}
        self._distinct = WeakValueDictionary[bytes, _Announcements]()
        self._problems: dict[Hashable, ConfigProblem] = {}

    def set_announcement(self, card: ReplicaCard) -> None:
        self.announcement = card
        for callback in self.on_announcement:
            callback()

    def heard(self, source: Hashable, name: str, state: ProcessState) -> None:
        # A problem in a connection's first report began at some earlier, unknown time.
        is_change = source in self._announcements
        digest = hashlib.blake2b(state.SerializeToString()).digest()
        if (cards := self._distinct.get(digest)) is None:
            cards = self._distinct[digest] = _Announcements(
                map(_bounded, state.replicas[:_MAX_ITEMS])
            )
        self._announcements[source] = cards
        self.note_config(source, name, state.config, is_change)

    def heard_of(self, source: Hashable, *cards: ReplicaCard) -> None:
        self.heard(source, "", ProcessState(replicas=cards))

    def note_config(
        self, source: Hashable, name: str, config: ConfigState, is_change: bool = True
    ) -> None:
        before = self._problems.pop(source, None)
        if config.ByteSize():
            keys = [key[:MAX_NAME_CHARACTERS] for key in config.needs_restart[:_MAX_ITEMS]]
            state = ConfigState(error=config.error[:_MAX_ERROR_LENGTH], needs_restart=keys)
            self._problems[source] = problem = ConfigProblem(
                process=name[:MAX_NAME_CHARACTERS], state=state
            )
            if is_change and problem != before:
                self.on_problem(problem)

    def gone(self, source: Hashable) -> None:
        self._announcements.pop(source, None)
        self._problems.pop(source, None)

    def announcements(self) -> Iterator[ReplicaCard]:
        """All reported announcements, with duplicates. Their signatures are not verified."""
        for cards in list(self._distinct.values()):
            yield from cards

    def replicas_of(self, source: Hashable) -> set[str] | None:
        """The ids of the replicas that a source is connected to, or None if it has not said."""
        reported = self._announcements.get(source)
        return None if reported is None else {each.id for each in reported}

    def problems(self) -> list[ConfigProblem]:
        return list({problem.process: problem for problem in self._problems.values()}.values())


def _bounded(card: ReplicaCard) -> ReplicaCard:
    address = card.address[:MAX_NAME_CHARACTERS]
    return ReplicaCard(id=card.id[:64], address=address, signature=card.signature[:64])
