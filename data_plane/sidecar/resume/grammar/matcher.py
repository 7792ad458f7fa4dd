"""Matches text against a grammar, incrementally.

The matcher tracks every possible parse of the text so far. Each parse is a stack of what must still
be matched: a node with its progress, on top of the stack that follows it. Equal stacks are
interned, so an ambiguous grammar does not multiply them.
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
    Unsupported,
)

# The table of interned stacks is cleared at this size, which frees those no longer in use.
_MAX_INTERNED = 50_000
# Limits the memory for one character. An enum needs three stacks for each of its values.
_MAX_STACKS = 120_000


@dataclass(eq=False, slots=True)
class Stack:
    node: Node
    #: How many of the node's characters, parts or repetitions have been matched.
    done: int
    below: "Stack | None"


class Matcher:
    """Its methods raise Unsupported when the budget is spent."""

    def __init__(self, grammar: Node, budget: Budget) -> None:
        self.budget = budget
        self._interned: dict[tuple[Node, int, Stack | None], Stack] = {}
        #: The current parses. None is a parse that has reached the end of the grammar.
        self.stacks: list[Stack | None] = [self._stack(grammar, 0, None)]

    @property
    def may_end(self) -> bool:
        return None in self._tops()

    @property
    def must_end(self) -> bool:
        return all(top is None for top in self._tops())

    def feed(self, text: str) -> bool:
        """Whether the grammar allows the text. After False, the matcher cannot be used again."""
        at = 0
        while at < len(text) and self.stacks:
            if skipped := self._skip_run(text, at):
                at += skipped
                continue
            if len(self._interned) > _MAX_INTERNED:
                self._interned.clear()
            parses = (self._after(top, text[at]) for top in self._tops() if top is not None)
            self.stacks = list(dict.fromkeys(stack for each in parses for stack in each))
            at += 1
        return bool(self.stacks)

    def _skip_run(self, text: str, at: int) -> int:
        """Consume a run of plain string characters or whitespace at once. Returns its length."""
        first = self.stacks[0]
        if first is None or not isinstance(first.node, Repeat) or not (run := first.node.run):
            return 0
        repeats, end = [], len(text)
        for stack in self.stacks:
            if stack is None or not isinstance(stack.node, Repeat) or stack.node.run is not run:
                return 0
            if stack.node.most is not None:
                end = min(end, at + stack.node.most - stack.done)
            repeats.append((stack.node, stack.done, stack.below))
        if not (found := run.match(text, at, end)) or not (length := found.end() - at):
            return 0
        self.stacks = [self._repeat(node, done + length, below) for node, done, below in repeats]
        return length

    def _tops(self) -> Iterator[Stack | None]:
        """Expand the stacks until each has a terminal on top, or is complete."""
        waiting, seen = list(self.stacks), set[Stack | None]()
        while waiting:
            self.budget.spend()
            if (stack := waiting.pop()) in seen:
                continue
            seen.add(stack)
            if len(seen) + len(waiting) > _MAX_STACKS:
                raise Unsupported("it is too complex")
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
            if character in node:
                yield top.below
        elif isinstance(node, Text) and node.text[top.done] == character:
            yield self._stack(node, done, top.below) if done < len(node.text) else top.below

    def _repeat(self, node: Repeat, done: int, below: Stack | None) -> Stack:
        return self._stack(node, min(done, node.least) if node.most is None else done, below)

    def _stack(self, node: Node, done: int, below: Stack | None) -> Stack:
        if (stack := self._interned.get(key := (node, done, below))) is None:
            stack = self._interned[key] = Stack(node, done, below)
        return stack
