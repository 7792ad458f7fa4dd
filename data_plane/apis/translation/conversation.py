"""A chat's messages, put together from the blocks or items of another API.

Chat templates are stricter than those APIs. They want one system message, and only at the start; an
assistant's reasoning, text and calls in one message; a tool's result right after the calls; and no
image in such a result.
"""

import base64
import binascii

from data_plane.codec.jsontext import Object

#: A text, or a part of a chat message such as an image.
Piece = str | Object
_SEAL = "tokenplane:"


class Conversation:
    def __init__(self, earlier: list[Object]) -> None:
        #: Without the instructions, which a later response does not inherit.
        self.messages = earlier
        self._tool_media: list[Piece] = []

    def system(self, text: str) -> None:
        """One that comes after the start is given to the model as the user's."""
        if all(message["role"] == "system" for message in self.messages[-1:]):
            self.messages[:] = with_instructions(
                [{"role": "system", "content": text}], self.opening
            )
        else:
            self.user([text])

    @property
    def opening(self) -> str:
        """The text of the system message."""
        first = self.messages[0] if self.messages else {}
        return str(first["content"]) if first.get("role") == "system" else ""

    def user(self, pieces: list[Piece]) -> None:
        pieces, self._tool_media = self._tool_media + pieces, []
        content: str | list[Object]
        if all(isinstance(piece, str) for piece in pieces):
            content = "\n".join(map(str, pieces))
        else:
            content = [{"type": "text", "text": x} if isinstance(x, str) else x for x in pieces]
        self.messages.append({"role": "user", "content": content})

    def reasoning(self, text: str) -> None:
        if text:
            turn = self._turn()
            turn["reasoning_content"] = turn.get("reasoning_content", "") + text

    def text(self, text: str) -> None:
        self._turn()["content"] += text

    def call(self, id: str, name: str, arguments: str) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn().setdefault("tool_calls", []).append(call)

    def result(self, id: str, pieces: list[Piece]) -> None:
        """Its images follow in the user's next message."""
        text = "\n".join(piece for piece in pieces if isinstance(piece, str))
        self.messages.append({"role": "tool", "tool_call_id": id, "content": text})
        self._tool_media += [piece for piece in pieces if not isinstance(piece, str)]

    def close(self) -> list[Object]:
        if self._tool_media:
            self.user([])
        return self.messages

    def _turn(self) -> Object:
        if not self.close() or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]


def with_instructions(messages: list[Object], instructions: str) -> list[Object]:
    if not instructions:
        return messages
    if messages and messages[0]["role"] == "system":
        instructions, messages = f"{instructions}\n\n{messages[0]['content']}", messages[1:]
    return [{"role": "system", "content": instructions}, *messages]


def image(url: str, detail: str | None = None) -> Object:
    described = {"detail": detail} if detail in ("low", "high") else {}
    return {"type": "image_url", "image_url": {"url": url} | described}


def sealed(text: str) -> str:
    """Text for a field that clients hand back unread. It is encoded, and not encrypted."""
    return _SEAL + base64.b64encode(text.encode()).decode()


def unsealed(value: str) -> str | None:
    """None for a value that came from another server."""
    try:
        return base64.b64decode(value[len(_SEAL) :]).decode() if value.startswith(_SEAL) else None
    except (binascii.Error, ValueError):
        return None
