"""Taking the tool calls out of an answer's text as it comes. A grammar keeps them well formed."""

from data_plane.contract.calls import Function, ToolCall
from data_plane.embedded.tools import CallFormat


class CallSplitter:
    def __init__(self, format: CallFormat) -> None:
        #: How many calls have begun.
        self.count = 0
        self._format = format
        self._waiting = ""
        self._may_begin = True
        self._has_begun = False
        #: Inside a call's arguments: how many brackets are open. Else None.
        self._depth: int | None = None
        self._in_string = self._escaped = False

    def feed(self, text: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """The text and the pieces of calls to send now. A call's first piece has its name."""
        self._waiting += text
        plain, pieces = "" if self._has_begun else self._take_text(is_last), []
        while self._has_begun:
            name = None if self._depth is not None else self._take_name()
            if self._depth is None:
                break
            arguments = self._take_arguments()
            if name or arguments:
                pieces.append(ToolCall(self.count - 1, function=Function(name, arguments)))
            if not self._waiting:
                break
        return plain, pieces

    def _take_text(self, is_last: bool) -> str:
        """It keeps back an ending from which a call may grow."""
        waiting, tag = self._waiting, self._format.tag
        start = tag or self._format.opening
        places = range(len(waiting)) if tag else [len(waiting) - len(waiting.lstrip())]
        end = len(waiting)
        for at in places if self._may_begin else ():
            self._has_begun = waiting.startswith(start, at)
            if self._has_begun or (not is_last and start.startswith(waiting[at:])):
                end = at
                break
        text, self._waiting = waiting[:end], waiting[end:]
        self._may_begin &= bool(tag) or not text.strip()
        return text

    def _take_name(self) -> str | None:
        _, _, rest = self._waiting.partition(self._format.opening)
        name, found, rest = rest.partition(self._format.middle)
        if not found:
            return None
        self._waiting, self._depth = rest, 0
        self.count += 1
        return name

    def _take_arguments(self) -> str:
        end = 0
        while self._depth is not None and end < len(self._waiting):
            character, end = self._waiting[end], end + 1
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = not self._escaped and character == "\\"
            elif character == '"':
                self._in_string = True
            elif character in "{[":
                self._depth += 1
            elif character in "}]":
                self._depth = self._depth - 1 or None
        arguments, self._waiting = self._waiting[:end], self._waiting[end:]
        return arguments
