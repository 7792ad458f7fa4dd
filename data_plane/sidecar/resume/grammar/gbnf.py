"""Writes what a matcher still allows as a GBNF grammar."""

import json

from data_plane.sidecar.resume.grammar.matcher import Matcher, Stack
from data_plane.sidecar.resume.grammar.nodes import (
    LAST_CHARACTER,
    Node,
    OneOf,
    Repeat,
    Series,
    Text,
    Unsupported,
    without,
)

_MAX_GRAMMAR_CHARS = 1 << 20
# Text is counted for each node that contains it, and before equal alternatives are merged.
_MAX_WRITTEN_CHARS = 4 * _MAX_GRAMMAR_CHARS
# A larger character class gets a rule, so that it is written only once.
_MAX_INLINE_RANGES = 16
_NOTHING = '""'


def gbnf_of(matcher: Matcher) -> str:
    return _Rules(matcher).text()


class _Rules:
    def __init__(self, matcher: Matcher) -> None:
        self._matcher = matcher
        self._names: dict[Node, str] = {}
        self._unwritten: list[Node] = []
        self._written_chars = 0

    def text(self) -> str:
        alternatives = dict.fromkeys(map(self._alternative, self._matcher.stacks))
        rules = [f"root ::= {' | '.join(alternatives)}\n"]
        size = len(rules[0])
        while self._unwritten and size <= _MAX_GRAMMAR_CHARS:
            node = self._unwritten.pop()
            rules.append(f"{self._names[node]} ::= {self._rest(node, 0) or _NOTHING}\n")
            size += len(rules[-1])
        if size > _MAX_GRAMMAR_CHARS:
            raise Unsupported("its grammar is too large")
        return "".join(rules)

    def _alternative(self, stack: Stack | None) -> str:
        parts = []
        while stack is not None:
            if rest := self._rest(stack.node, stack.done):
                parts.append(rest)
            stack = stack.below
        return " ".join(parts) or _NOTHING

    def _rest(self, node: Node, done: int) -> str:
        """The GBNF for the unmatched part of a node. Empty if it is fully matched."""
        self._matcher.budget.spend()
        rest = self._write(node, done)
        self._written_chars += len(rest)
        if self._written_chars > _MAX_WRITTEN_CHARS:
            raise Unsupported("its grammar is too large")
        return rest

    def _write(self, node: Node, done: int) -> str:
        if isinstance(node, Text):
            rest = node.text[done:]
            return json.dumps(rest, ensure_ascii=False) if rest else ""
        if isinstance(node, OneOf):
            return _class_of(node)
        if isinstance(node, Series):
            self._matcher.budget.spend_on(node.parts)
            return " ".join(filter(None, map(self._name, node.parts[done:])))
        if not isinstance(node, Repeat):
            return f"({' | '.join(self._name(each) or _NOTHING for each in node.options)})"
        least, most = max(node.least - done, 0), "" if node.most is None else node.most - done
        if most == 0 or not (part := self._name(node.part)):
            return ""
        short = {(0, ""): "*", (1, ""): "+", (0, 1): "?"}
        return part + short.get((least, most), f"{{{least},{most}}}")

    def _name(self, node: Node) -> str:
        is_small_class = isinstance(node, OneOf) and len(node.ranges) <= _MAX_INLINE_RANGES
        if is_small_class or isinstance(node, Text):
            return self._rest(node, 0)
        if isinstance(node, Series) and len(node.parts) < 2:
            return self._name(node.parts[0]) if node.parts else ""
        if node not in self._names:
            self._names[node] = f"r{len(self._names)}"
            self._unwritten.append(node)
        return self._names[node]


def _class_of(node: OneOf) -> str:
    """A character class. The engines handle non-ASCII characters best in a negated class."""
    negated = any(last == LAST_CHARACTER for _, last in node.ranges)
    ranges = without([(0, LAST_CHARACTER)], node.ranges) if negated else node.ranges
    listed = (_character(a) if a == b else f"{_character(a)}-{_character(b)}" for a, b in ranges)
    return f"[{'^' * negated}{''.join(listed)}]"


def _character(code: int) -> str:
    """All ASCII is escaped, since xgrammar takes all hex digits after `\\x` as one escape."""
    return chr(code) if code > 0x7F else f"\\x{code:02x}"
