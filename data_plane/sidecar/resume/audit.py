"""Comparing what a model generated with what the engine's parser delivered.

A parser that starts in mid-answer may drop output or add to it, and still report success. Where a
stream carries token ids, their text shows what the model really wrote. The comparison ignores
whitespace, and markers that the parser removed.
"""

import functools
import re
from collections import defaultdict
from typing import NamedTuple

from data_plane.codec.jsontext import Object
from data_plane.codec.outputs import REASONING_KEYS, stop_string_in
from data_plane.contract.calls import Function, ToolCall
from data_plane.sidecar.parts.markups import HARMONY, Markup
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.upstream.splice import cannot_resume

_SPECIAL_TOKEN = r"<\|\w{1,40}\|>"
# A Harmony message's header, as in <|start|>assistant<|channel|>final<|message|>.
_HARMONY_HEADER = r"(?:<\|start\|>|<\|channel\|>|^to=).{0,300}?(?:<\|message\|>|$)"
# When a limit or a stop string ends an answer, a parser may still hold the start of a marker.
_HELD_BACK_CHARACTERS = 64


class Difference(NamedTuple):
    #: Generated text that was not delivered, and delivered text that was not generated.
    missing: str
    extra: str


def compare(markup: Markup, generated: str, delivered: str) -> Difference:
    """Everything after the first mismatch counts as different."""
    delivered, at, missing = _without_whitespace(delivered), 0, list[str]()
    for number, piece in enumerate(_markers(markup).split(_without_whitespace(generated))):
        is_text = number % 2 == 0
        if not missing and delivered.startswith(piece, at):
            at += len(piece)
        elif is_text and piece:
            if not missing and piece.startswith(rest := delivered[at:]):
                piece, at = piece[len(rest) :], len(delivered)
            missing.append(piece)
    return Difference("".join(missing), delivered[at:])


class Audit:
    """Checks one continuation, at its first output and before its last chunk is passed on."""

    def __init__(self, tokenizer: Tokenizer, markup: Markup, body: Object) -> None:
        self._tokenizer, self._markup, self._model = tokenizer, markup, body.get("model", "")
        self._delivers_every_call = body.get("parallel_tool_calls") is not False
        self._ids: list[int] = []
        #: The reasoning and text before the first tool call, in the order of their arrival.
        self._prose: list[str] = []
        #: The pieces of each tool call's arguments.
        self._calls: defaultdict[int, list[str]] = defaultdict(list)

    def watches(self, is_text: bool) -> bool:
        return True

    async def follow(self, choice: Object, ids: list[int]) -> None:
        """Raises Failure if the stream so far is not what the model generated."""
        self._ids += ids
        delta, had_output = choice.get("delta") or {}, bool(self._prose or self._calls)
        if not self._calls:
            reasoning = next(filter(None, map(delta.get, REASONING_KEYS)), "")
            self._prose += filter(None, (reasoning, delta.get("content")))
        for call in delta.get("tool_calls") or ():
            piece = (call.get("function") or {}).get("arguments") or ""
            self._calls[call.get("index") or 0].append(piece)
        if choice.get("finish_reason"):
            await self._check_end(choice)
        elif self._prose and not had_output:
            # Failing this early still allows the answer to be regenerated.
            self._compare(await self._generated(self._ids))

    async def _check_end(self, choice: Object) -> None:
        generated, markup = await self._generated(self._ids), self._markup
        stop, was_cut = stop_string_in(choice) or "", choice["finish_reason"] == "length"
        arguments = ["".join(pieces) for pieces in self._calls.values()]
        if not (stop or was_cut) and not all(map(_is_whole_json, arguments)):
            raise cannot_resume("the engine's parser dropped part of a tool call")
        starts = [generated.find(marker) for marker in (markup.call_list, markup.call) if marker]
        first_call = min((start for start in starts if start >= 0), default=None)
        if self._calls and first_call is None:
            return  # A forced call may be bare JSON, without any marker.
        missing = self._compare(generated[:first_call] if self._calls or was_cut else generated)
        if stop or was_cut:
            is_complete = len(missing) <= len(stop) + _HELD_BACK_CHARACTERS
        elif self._calls:
            quoted = "".join((*self._prose, *arguments)).count(markup.call)
            written = generated.count(markup.call) - quoted if self._delivers_every_call else 1
            is_complete = not missing and written <= len(self._calls)
        else:  # The end-of-sequence token has an id, but is not delivered.
            is_complete = _without_whitespace(await self._generated(self._ids[-1:])).endswith(
                missing
            )
        if not is_complete:
            raise cannot_resume("the engine's parser dropped part of what the model generated")

    def _compare(self, generated: str) -> str:
        missing, extra = compare(self._markup, generated, "".join(self._prose))
        # Text that follows a call may share the call's chunk.
        if extra and (missing or not self._calls):
            raise cannot_resume("the engine's parser delivered text that the model did not write")
        return missing

    async def _generated(self, ids: list[int]) -> str:
        text = await self._tokenizer.detokenize(self._model, ids) if ids else None
        if text is None:
            raise cannot_resume("without token ids, the engine's parser cannot be checked")
        return text


def _is_whole_json(arguments: str) -> bool:
    return not arguments or ToolCall(function=Function("call", arguments)).is_whole


def _without_whitespace(text: str) -> str:
    """Remove whitespace, and the replacement character of a token that ends in mid-character."""
    return "".join(text.split()).replace("\ufffd", "")


@functools.cache
def _markers(markup: Markup) -> re.Pattern[str]:
    own = [re.escape(_without_whitespace(marker)) for marker in markup.reasoning if marker]
    patterns = [_HARMONY_HEADER] if markup is HARMONY else own
    return re.compile(f"({'|'.join([*patterns, _SPECIAL_TOKEN])})")
