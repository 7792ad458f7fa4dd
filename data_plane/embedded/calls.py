"""Streaming parser that separates tool calls from an answer's text.

Text passes through until a call opens. The parser then reads the function name, and finds the end
of the JSON arguments by counting brackets outside strings. It validates nothing, because the
grammar (grammar.py) guarantees well-formed calls.
"""

from data_plane.contract.calls import Function, ToolCall
from data_plane.embedded.tools import CallFormat


class CallSplitter:
    def __init__(self, format: CallFormat) -> None:
        # The number of calls started so far.
        self.count = 0
        self._format = format
        self._buffer = ""
        self._may_begin = True
        self._has_begun = False
        # The bracket depth inside a call's arguments, or None outside them.
        self._depth: int | None = None
        self._in_string = self._escaped = False

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Return the text and tool call deltas to send now. A call's first delta has its name."""
        self._buffer += text
        plain, pieces = "" if self._has_begun else self._take_text(is_last), []
        while self._has_begun:
            name = None if self._depth is not None else self._take_name()
            if self._depth is None:
                break
            arguments = self._take_arguments()
            if name or arguments:
                pieces.append(ToolCall(self.count - 1, function=Function(name, arguments)))
            if not self._buffer:
                break
        return plain, pieces

    def _take_text(self, is_last: bool) -> str:
        """Return the text before the first call, withholding a suffix that may start a call."""
        buffer, tag = self._buffer, self._format.tag
        start = tag or self._format.opening
        offsets = range(len(buffer)) if tag else [len(buffer) - len(buffer.lstrip())]
        end = len(buffer)
        for at in offsets if self._may_begin else ():
            self._has_begun = buffer.startswith(start, at)
            if self._has_begun or (not is_last and start.startswith(buffer[at:])):
                end = at
                break
        text, self._buffer = buffer[:end], buffer[end:]
        self._may_begin &= bool(tag) or not text.strip()
        return text

    def _take_name(self) -> str | None:
        _, _, rest = self._buffer.partition(self._format.opening)
        name, found, rest = rest.partition(self._format.middle)
        if not found:
            return None
        self._buffer, self._depth = rest, 0
        self.count += 1
        return name

    def _take_arguments(self) -> str:
        end = 0
        while self._depth is not None and end < len(self._buffer):
            character, end = self._buffer[end], end + 1
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth = self._depth - 1 or None
        arguments, self._buffer = self._buffer[:end], self._buffer[end:]
        return arguments
