"""A model's tokenizer: encodes text to token ids, and maps token ids to bytes."""

import json
import re
from collections.abc import Callable
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from data_plane.contract.failure import StartupError
from data_plane.embedded.config import read_json

_REASONING_MARKERS = (b"<think>", b"</think>")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class _Ends(msgspec.Struct):
    eos_token_id: int | list[int] | None = None


class Vocabulary:
    def __init__(self, folder: Path, size: int) -> None:
        path = folder / "tokenizer.json"
        try:
            editable = Tokenizer.from_file(path)
            editable.truncation = editable.padding = None
            self._tokenizer = editable.compile()
        except (OSError, ValueError) as problem:
            raise StartupError(f"cannot read {path}: {problem}; give a complete model") from None
        # The model's vocabulary size, which can be larger than the tokenizer's.
        self.size = size
        self._bytes = [b""] * size
        to_bytes = _byte_decoder(json.dumps(json.loads(path.read_bytes()).get("decoder")))
        added = self._tokenizer.added_tokens
        for name, token in self._tokenizer.get_vocab().items():
            if token < size:
                self._bytes[token] = name.encode() if token in added else to_bytes(name)
        self._special = {token for token, entry in added.items() if entry.special}
        named = {self._bytes[token]: token for token in added if token < size}
        markers = [named[marker] for marker in _REASONING_MARKERS if marker in named]
        #: The tokens that open and close reasoning, if the model has both.
        self.reasoning_markers = markers if len(markers) == len(_REASONING_MARKERS) else []
        # The length of the longest token in bytes, which also bounds its characters.
        self.longest_token = max(map(len, self._bytes))
        # The end-of-sequence tokens.
        self.end_tokens = frozenset(token for token in _end_tokens(folder) if 0 <= token < size)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids

    def encode_answer(self, text: str) -> list[int] | None:
        """Return tokens that detokenize to exactly `text`, or None if the tokenizer finds none."""
        # SentencePiece tokenizers prepend a space.
        for form in (text, text.removeprefix(" ")):
            encoding = self._tokenizer.encode(
                form, add_special_tokens=False, encode_special_tokens=True
            )
            known = all(token < self.size for token in encoding.ids)
            if known and b"".join(map(self.visible_bytes, encoding.ids)) == text.encode():
                return encoding.ids
        return None

    def unhide_special_tokens(self, text: str) -> None:
        """Make the special tokens that occur in `text` visible in the output."""
        self._special = {id for id in self._special if self._bytes[id] not in text.encode()}

    def bytes_of(self, token: int) -> bytes:
        """Return a token's bytes, which may be an incomplete UTF-8 character."""
        return self._bytes[token]

    def visible_bytes(self, token: int) -> bytes:
        """Return the bytes that a token adds to the output. Special tokens add none."""
        return b"" if token in self._special else self._bytes[token]


def _byte_decoder(decoder: str) -> Callable[[str], bytes]:
    """Return a function from token string to bytes. `tokenizers` decodes only whole characters."""
    if "ByteLevel" not in decoder:
        return _sentencepiece_bytes
    # In byte-level BPE, printable bytes map to themselves and the rest, in order, to U+0100 and up.
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(0x100)) - printable)
    table = {0x100 + number: byte for number, byte in enumerate(others)}
    return lambda name: name.translate(table).encode("latin-1", errors="replace")


def _sentencepiece_bytes(name: str) -> bytes:
    byte = _BYTE_TOKEN.fullmatch(name)
    return bytes.fromhex(byte[1]) if byte else name.replace("\u2581", " ").encode()


def _end_tokens(folder: Path) -> list[int]:
    tokens: list[int] = []
    for path in (folder / "config.json", folder / "generation_config.json"):
        if path.exists() and (ends := read_json(path, _Ends).eos_token_id) is not None:
            tokens += [ends] if isinstance(ends, int) else ends
    return tokens
