"""Reads agent conversations from a JSON Lines file, or a folder in kv-cache-tester's format."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from control_plane.simulator.settings import SimulateSettings
from control_plane.simulator.trace import (
    MAX_TOKENS,
    TracedRequest,
    TraceError,
    decode,
    json_lines,
    text_of,
)

_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e15)]
_MOONCAKE = ("timestamp", "single requests, which are replayed without --agents")
# Each conversation and each tool set takes its block ids from its own range of this size.
_BLOCK_RANGE = 2**32


class Turn(NamedTuple):
    #: Think time: seconds between the previous answer and this request.
    pause: _Seconds
    prompt_tokens: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    output_tokens: _Tokens
    #: The index of the earlier turn that shares the longest prefix with this one, or -1.
    parent: int
    #: The length of the prefix shared with `parent`.
    kept_tokens: _Tokens


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]
    #: The size of the tool definitions that start each prompt. Conversations with the same size are
    #: assumed to have the same tools, and share that prefix.
    tool_tokens: _Tokens = 0

    def requests(self, number: int, block_tokens: int) -> Iterator[tuple[float, TracedRequest]]:
        """Yield each turn's think time and request. A different `number` gives new prompts."""
        new_ids = itertools.count(2 * number * _BLOCK_RANGE)
        first_tool = (2 * self.tool_tokens + 1) * _BLOCK_RANGE
        tools = range(first_tool, first_tool + self.tool_tokens // block_tokens)
        prompts: list[tuple[int, ...]] = []
        for turn in self.turns:
            kept: Sequence[int] = () if prompts else tools
            if turn.parent >= 0:
                kept = prompts[turn.parent][: turn.kept_tokens // block_tokens]
            kept = kept[: turn.prompt_tokens // block_tokens]
            new = -(-turn.prompt_tokens // block_tokens) - len(kept)
            prompts.append(blocks := (*kept, *itertools.islice(new_ids, new)))
            is_last, output = len(prompts) == len(self.turns), max(turn.output_tokens, 1)
            request = TracedRequest(0, turn.prompt_tokens, output, blocks, f"c{number}", is_last)
            yield turn.pause, request


def read_conversations(path: Path, settings: SimulateSettings) -> list[Conversation]:
    """Read conversations, truncate them to the settings' limits, and drop those too short."""
    whole = _from_folder(path, settings.max_turns) if path.is_dir() else _from_file(path)
    truncated = [_truncated(each, settings) for each in whole]
    if not truncated:
        raise TraceError(f"{path} holds no conversations")
    if not (kept := [each for each in truncated if len(each.turns) >= settings.min_turns]):
        raise TraceError(
            f"no conversation in {path} has {settings.min_turns} turns (--min-turns) "
            f"within {settings.max_context_tokens} tokens (--max-context-tokens)"
        )
    return kept


def _truncated(conversation: Conversation, settings: SimulateSettings) -> Conversation:
    turns = []
    for turn in conversation.turns[: settings.max_turns]:
        output_tokens = min(turn.output_tokens, settings.max_answer_tokens)
        if turn.prompt_tokens + output_tokens > settings.max_context_tokens:
            break
        pause = min(turn.pause, settings.max_pause)
        turns.append(turn._replace(pause=pause, output_tokens=output_tokens))
    return replace(conversation, turns=turns)


def _from_file(path: Path) -> Iterator[Conversation]:
    for number, conversation in json_lines(path, Conversation, _MOONCAKE):
        for at, turn in enumerate(conversation.turns):
            if not -1 <= turn.parent < at:
                why = f"the parent of turn {at} must be -1 or an earlier turn, not {turn.parent}"
                raise TraceError(f"{path}, line {number}: {why}")
        yield conversation


class _Recorded(msgspec.Struct):
    """One request in kv-cache-tester's format. A sub-agent's entry has no prompt tokens."""

    t: _Seconds = 0
    prompt_tokens: _Tokens = msgspec.field(default=0, name="in")
    output_tokens: _Tokens = msgspec.field(default=0, name="out")
    hash_ids: list[int | str] = []
    think_time: float | None = None
    api_time: float | None = None


class _Recording(msgspec.Struct):
    requests: list[_Recorded]
    block_size: Annotated[int, msgspec.Meta(ge=1, le=65536)] = 64
    tool_tokens: _Tokens = 0


def _from_folder(folder: Path, max_turns: int) -> Iterator[Conversation]:
    for path in sorted(folder.glob("[!.]*.json")):
        recording = decode(text_of(path), _Recording, str(path), _MOONCAKE)
        requests = [each for each in recording.requests if each.prompt_tokens][:max_turns]
        yield Conversation(list(_turns_of(requests, recording.block_size)), recording.tool_tokens)


def _turns_of(requests: Sequence[_Recorded], block_size: int) -> Iterator[Turn]:
    # The first turn that contained each block. The key is the first turn of the preceding block,
    # the block's position and its id, so blocks match only after an equal prefix.
    first_turns: dict[tuple[int, int, int | str], int] = {}
    for at, request in enumerate(requests):
        parent, kept, first = -1, 0, -1
        for position, id in enumerate(request.hash_ids):
            if (first := first_turns.setdefault((first, position, id), at)) != at:
                parent, kept = first, position + 1
        pause = request.think_time
        if pause is None or not math.isfinite(pause):
            before = requests[max(at - 1, 0)]
            pause = request.t - before.t - (before.api_time or 0)
        tokens = request.prompt_tokens, request.output_tokens
        yield Turn(max(0, pause), *tokens, parent, kept * block_size)
