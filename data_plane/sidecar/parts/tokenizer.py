"""Tokenizer: access to an engine's tokenizer and chat template over HTTP."""

from typing import Any, ClassVar

from data_plane.codec.jsontext import Object
from data_plane.sidecar.parts.discovery import Part


class Tokenizer(Part):
    """Each method returns an empty list or None if the engine cannot provide the result."""

    #: Whether tokenizing requires a generation, which a prefill or decode engine cannot run alone.
    needs_generation: ClassVar[bool] = False

    async def tokenize(self, model: str, text: str, special: bool = False) -> list[int]:
        """`special` adds the special tokens that begin a prompt, such as BOS."""
        return []

    async def detokenize(self, model: str, ids: list[int]) -> str | None:
        return None

    async def chat_ids(self, body: Object) -> list[int]:
        """The token ids of a chat request's prompt, with the chat template applied."""
        return []

    async def ids_of(self, model: str, prompt: Any, special: bool = True) -> list[int]:
        """The token ids of one completion prompt, which is either text or already ids."""
        if type(prompt) is str:
            return await self.tokenize(model, prompt, special)
        return prompt if type(prompt) is list else []
