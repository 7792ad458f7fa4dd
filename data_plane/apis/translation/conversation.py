"""Builds chat messages from the items of Responses or the blocks of Messages.

Those APIs accept items in almost any order, but chat templates do not. Whatever is added here, the
result has the form that the strictest templates (Mistral's) require:

    system? (user (assistant-with-calls tool+)* assistant)* user (assistant-with-calls tool+)*

Consecutive items of one role are merged. Every call is directly followed by one text-only result,
in the order of the calls. Where the form needs a message that the client did not send, a short
placeholder is inserted. A turn is never rewritten once the next assistant turn has begun, so a
growing conversation keeps its prefix, and the work is linear in its size.
"""

from collections import deque
from dataclasses import dataclass, field

from data_plane.apis.translation.reading import ReaderState
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.messages import EncodedMessages, Messages
from data_plane.contract.calls import Function, ToolCall

#: Text, or a chat content part such as an image.
Piece = str | Object
NO_USER_MESSAGE = "(continue)"
NO_ASSISTANT_MESSAGE = "(no reply)"
NO_RESULT = "(the tool call returned no result)"
_SEPARATOR = "\n\n"


@dataclass(slots=True)
class _AssistantTurn:
    reasoning: list[str] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    calls: list[Object] = field(default_factory=list)
    #: The result of each call, by the call's position.
    results: dict[int, str] = field(default_factory=dict)
    #: The positions of the calls that have no result yet, by call id. An id may be repeated.
    unanswered: dict[str, deque[int]] = field(default_factory=dict)
    #: System text that came after the calls. It is appended to the last result.
    notes: list[str] = field(default_factory=list)

    def __copy__(self) -> "_AssistantTurn":
        unanswered = {id: positions.copy() for id, positions in self.unanswered.items()}
        lists = self.reasoning[:], self.texts[:], self.calls[:]
        return _AssistantTurn(*lists, self.results.copy(), unanswered, self.notes[:])

    def messages(self) -> list[Object]:
        message: Object = {"role": "assistant", "content": _SEPARATOR.join(self.texts)}
        if self.reasoning:
            message["reasoning_content"] = _SEPARATOR.join(self.reasoning)
        if not self.calls:
            return [message]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": self.results.get(at, NO_RESULT)}
            for at, call in enumerate(self.calls)
        ]
        results[-1]["content"] = _SEPARATOR.join([results[-1]["content"], *self.notes])
        return [message | {"tool_calls": self.calls}, *results]


class Conversation(ReaderState):
    def __init__(self) -> None:
        self.call_ids: set[str] = set()
        self._system: list[str] = []
        # The messages that can no longer change. The earlier ones may have been encoded.
        self._encoded: list[EncodedMessages] = []
        self._finished: list[Object] = []
        # The latest assistant turn and the user content after it. Both can still grow.
        self._assistant: _AssistantTurn | None = None
        self._user: list[Piece] = []

    @property
    def system_prompt(self) -> str:
        return _SEPARATOR.join(self._system)

    @property
    def is_empty(self) -> bool:
        return not (self._system or self._has_turns)

    @property
    def _has_turns(self) -> bool:
        return bool(self._encoded or self._finished or self._assistant or self._user)

    def system(self, text: str) -> None:
        """Add system text. After the first turn it joins the preceding result or user message.

        Agents send reminders after many tool results. As a user message, each would start a new
        turn, at which many templates drop the earlier reasoning and so change the prefix.
        """
        if not text:
            return
        if not self._has_turns:
            self._system.append(text)
        elif self._assistant and self._assistant.calls and not self._user:
            self._assistant.notes.append(text)
        else:
            self._user.append(text)

    def user(self, pieces: list[Piece]) -> None:
        texts = [piece for piece in pieces if isinstance(piece, str)]
        self._user += ["\n".join(texts)] if len(texts) == len(pieces) else pieces

    def reasoning(self, text: str) -> None:
        if text:
            self._assistant_turn().reasoning.append(text)

    def text(self, text: str) -> None:
        turn = self._assistant_turn()
        if text:
            turn.texts.append(text)

    def call(self, id: str, name: str, arguments: str) -> None:
        """Add a tool call. Engines parse its arguments, so invalid JSON is wrapped in an object."""
        if not arguments.strip():
            arguments = "{}"
        elif not ToolCall(function=Function(arguments=arguments)).is_whole:
            arguments = dump({"invalid_json": arguments}).decode()
        turn = self._assistant_turn()
        positions = turn.unanswered.setdefault(id, deque())
        positions.append(len(turn.calls))
        if len(positions) > 1:  # Some tokenizers refuse a message with two calls of one id.
            id = f"{id}{len(turn.calls):09d}"
        function = {"name": name, "arguments": arguments}
        turn.calls.append({"id": id, "type": "function", "function": function})
        self.call_ids.add(id)

    def result(self, id: str, pieces: list[Piece]) -> None:
        """Add a tool result. Its images go into the next user message."""
        text = "\n".join(piece for piece in pieces if isinstance(piece, str))
        if (turn := self._assistant) and (positions := turn.unanswered.get(id)):
            turn.results[positions.popleft()] = text
        else:  # The result is late or repeated, or the client has trimmed its call away.
            late = f"Result of the tool call {id}:\n{text}"
            is_in_tool_loop = turn and turn.calls and not self._user
            (turn.notes if turn and is_in_tool_loop else self._user).append(late)
        self._user += [piece for piece in pieces if not isinstance(piece, str)]

    def extend(self, messages: list[Object]) -> None:
        """Add chat messages that were stored with an earlier response."""
        for message in messages:
            role, content = message["role"], message["content"]
            if role == "system":
                self.system(content)
            elif role == "user":
                self.user([content] if isinstance(content, str) else content)
            elif role == "tool":
                self.result(message["tool_call_id"], [content])
            else:
                self.reasoning(message.get("reasoning_content", ""))
                self.text(content)
                for call in message.get("tool_calls", ()):
                    self.call(call["id"], call["function"]["name"], call["function"]["arguments"])

    def encode_finished(self) -> None:
        """Encode the finished messages now, for all requests that continue from this state."""
        if self._finished:
            self._encoded.append(EncodedMessages.of(self._finished))
            self._finished = []

    def close(self, allow_prefill: bool = False) -> Messages:
        """Return the messages. Only with `allow_prefill` can the last be the assistant's."""
        turn = self._assistant
        if not (self._user or (turn and (turn.calls or allow_prefill))):
            self._user.append(NO_USER_MESSAGE)
        self._finish_turn()
        return with_instructions([*self._encoded, *self._finished], self.system_prompt)

    def _assistant_turn(self) -> _AssistantTurn:
        turn = self._assistant
        if turn is None or self._user or turn.results or turn.notes:
            if not self._has_turns:
                self._user.append(NO_USER_MESSAGE)
            self._finish_turn()
            turn = self._assistant = _AssistantTurn()
        return turn

    def _finish_turn(self) -> None:
        messages = self._finished
        if self._assistant:
            messages += self._assistant.messages()
        if self._user:
            if messages and messages[-1]["role"] == "tool":
                messages.append({"role": "assistant", "content": ""})
            if messages:
                messages[-1]["content"] = messages[-1]["content"] or NO_ASSISTANT_MESSAGE
            messages.append({"role": "user", "content": _user_content(self._user)})
        self._assistant, self._user = None, []


def _user_content(pieces: list[Piece]) -> str | list[Object]:
    texts = [piece for piece in pieces if isinstance(piece, str)]
    if len(texts) == len(pieces):
        return _SEPARATOR.join(filter(None, texts))
    return [{"type": "text", "text": x} if isinstance(x, str) else x for x in pieces if x]


def with_instructions(messages: Messages, instructions: str) -> Messages:
    """Return the messages with `instructions` at the start of their system message."""
    if not instructions:
        return messages
    if isinstance(first := messages[0], dict) and first["role"] == "system":
        instructions, messages = instructions + _SEPARATOR + first["content"], messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def image(url: str, detail: str | None = None) -> Object:
    described = {"detail": detail} if detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url} | described}
