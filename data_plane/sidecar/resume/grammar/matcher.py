"""Running a text through a grammar.

The matcher keeps every way in which the text so far can be read. Each is a stack of what has yet to
come: a node with how far it has got, on top of the stack that follows it. Equal stacks are one
object, so an ambiguous grammar does not multiply them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from data_plane.sidecar.resume.grammar.nodes import (
    Budget,
    Either,
    Node,
    OneOf,
    Repeat,
    Series,
    Text,
)

# The stacks that no reading has any longer are forgotten when there are so many.
_MOST_KNOWN = 50_000


@dataclass(eq=False, slots=True)
class Stack:
    node: Node
    #: The characters of a text, the parts of a series or the rounds of a repeat that are done.
    done: int
    below: "Stack | None"


class Matcher:
    """Its methods raise Unsupported when the budget is spent."""

    def __init__(self, grammar: Node, budget: Budget) -> None:
        self.budget = budget
        self._known: dict[tuple[Node, int, Stack | None], Stack] = {}
        #: None stands for a reading that has come to the grammar's end.
        self.stacks: list[Stack | None] = [self._stack(grammar, 0, None)]

    @property
    def may_end(self) -> bool:
        return None in self._tops()

    @property
    def must_end(self) -> bool:
        return all(top is None for top in self._tops())

    def feed(self, text: str) -> bool:
        """Whether the grammar allows the text. If not, the matcher is of no further use."""
        at = 0
        while at < len(text) and self.stacks:
            if skipped := self._skip_run(text, at):
                at += skipped
                continue
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            readings = (self._after(top, text[at]) for top in self._tops() if top is not None)
            self.stacks = list(dict.fromkeys(stack for each in readings for stack in each))
            at += 1
        return bool(self.stacks)

    def _skip_run(self, text: str, at: int) -> int:
        """Take a run of a string's plain characters, or of blanks, in one step."""
        first = self.stacks[0]
        if first is None or not isinstance(first.node, Repeat) or not (run := first.node.run):
            return 0
        if not (found := run.match(text, at)) or not (length := found.end() - at):
            return 0
        repeats = []
        for stack in self.stacks:
            if stack is None or not isinstance(stack.node, Repeat) or stack.node.run is not run:
                return 0
            if stack.node.most is not None:
                length = min(length, stack.node.most - stack.done)
            repeats.append((stack.node, stack.done, stack.below))
        self.stacks = [self._repeat(node, done + length, below) for node, done, below in repeats]
        return length

    def _tops(self) -> Iterator[Stack | None]:
        """Unfold the stacks until each has a character on top."""
        waiting, seen = list(self.stacks), set[Stack | None]()
        while waiting:
            if (stack := waiting.pop()) in seen:
                continue
            seen.add(stack)
            self.budget.spend()
            if stack is None:
                yield None
                continue
            node, done, below = stack.node, stack.done, stack.below
            if isinstance(node, Series) and node.parts:
                rest = self._stack(node, done + 1, below) if done + 1 < len(node.parts) else below
                waiting.append(self._stack(node.parts[done], 0, rest))
            elif isinstance(node, Either):
                waiting += (self._stack(option, 0, below) for option in node.options)
            elif isinstance(node, Repeat):
                if done >= node.least:
                    waiting.append(below)
                if done != node.most:
                    waiting.append(self._stack(node.part, 0, self._repeat(node, done + 1, below)))
            elif isinstance(node, OneOf) or (isinstance(node, Text) and node.text):
                yield stack
            else:
                waiting.append(below)

    def _after(self, top: Stack, character: str) -> Iterator[Stack | None]:
        node, done = top.node, top.done + 1
        if isinstance(node, OneOf):
            if any(first <= ord(character) <= last for first, last in node.ranges):
                yield top.below
        elif isinstance(node, Text) and node.text[top.done] == character:
            yield self._stack(node, done, top.below) if done < len(node.text) else top.below

    def _repeat(self, node: Repeat, done: int, below: Stack | None) -> Stack:
        return self._stack(node, min(done, node.least) if node.most is None else done, below)

    def _stack(self, node: Node, done: int, below: Stack | None) -> Stack:
        if (stack := self._known.get(key := (node, done, below))) is None:
            stack = self._known[key] = Stack(node, done, below)
        return stack
