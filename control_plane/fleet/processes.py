"""What the other processes have said of themselves, and of the replicas that they know."""

from collections.abc import Callable, Hashable, Iterator

from data_plane.contract.names import LONGEST_NAME
from tokenplane.v1.overview_pb2 import ConfigProblem
from tokenplane.v1.process_pb2 import ConfigState, ProcessState, ReplicaCard

_MOST_ITEMS = 64
_LONGEST_ERROR = 1000


class Processes:
    """A source is whatever a process speaks through. What it said ends with that."""

    def __init__(self) -> None:
        #: This replica's own. It is empty where no other could reach it, as in a simulation.
        self.card = ReplicaCard()
        #: Told when that changes.
        self.on_card: list[Callable[[], None]] = []
        #: Told of each process's new problem.
        self.on_problem: Callable[[ConfigProblem], None] = lambda problem: None
        self._cards: dict[Hashable, list[ReplicaCard]] = {}
        self._problems: dict[Hashable, ConfigProblem] = {}

    def set_card(self, card: ReplicaCard) -> None:
        self.card = card
        for callback in self.on_card:
            callback()

    def heard(self, source: Hashable, name: str, state: ProcessState) -> None:
        self.heard_of(source, *state.replicas[:_MOST_ITEMS])
        self.note_config(source, name, state.config)

    def heard_of(self, source: Hashable, *cards: ReplicaCard) -> None:
        self._cards[source] = [
            ReplicaCard(id=x.id[:64], address=x.address[:LONGEST_NAME], signature=x.signature[:64])
            for x in cards
        ]

    def note_config(self, source: Hashable, name: str, config: ConfigState) -> None:
        before = self._problems.pop(source, None)
        if config.ByteSize():
            keys = [key[:LONGEST_NAME] for key in config.needs_restart[:_MOST_ITEMS]]
            state = ConfigState(error=config.error[:_LONGEST_ERROR], needs_restart=keys)
            self._problems[source] = problem = ConfigProblem(
                process=name[:LONGEST_NAME], state=state
            )
            if problem != before:
                self.on_problem(problem)

    def gone(self, source: Hashable) -> None:
        self._cards.pop(source, None)
        self._problems.pop(source, None)

    def cards(self) -> Iterator[ReplicaCard]:
        """Unchecked, and many times each."""
        for cards in self._cards.values():
            yield from cards

    def replicas_of(self, source: Hashable) -> set[str] | None:
        """The ids of those that it is connected to. None if it does not say."""
        return {card.id for card in self._cards[source]} if source in self._cards else None

    def problems(self) -> list[ConfigProblem]:
        return list({problem.process: problem for problem in self._problems.values()}.values())
