"""Turns the stores and removals of one rank's blocks into those of the router's hashes.

The engine names blocks of tokens by hashes of its own, and the router names blocks of text. They
meet in a prompt's token ids. Blocks that were stored one after another form a run. When a run
turns out to be the end of a prompt, each of the prompt's new hashes is tied to the block at its
place, and is reported as stored. When the engine removes that block, it is reported as evicted.
So nothing is kept of the many blocks in between, or of those that an earlier turn has tied.

A prompt that was computed, but whose ids or run are not known, is tied to the newest block. An LRU
cache drops both at about the same time.
"""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from data_plane.sdk.engine import Report
from data_plane.sidecar.probe.kv_events.batch import (
    CLEARED,
    REMOVED,
    STORED,
    BlockHash,
    Event,
    packed,
)

_ID_BYTES = 4
# A run is found by this many of a prompt's last tokens, and then compared whole.
_NEEDLE_TOKENS = 16
_MOST_RUNS, _MOST_RUN_BYTES = 1024, 8 << 20


@dataclass(eq=False)
class Prompt:
    hashes: Sequence[int]
    #: Its packed token ids, once they are known.
    ids: bytes = b""


@dataclass
class _Run:
    parent: BlockHash | None
    block_size: int
    place: Hashable
    blocks: list[BlockHash] = field(default_factory=list)
    ids: bytearray = field(default_factory=bytearray)
    #: How many bytes of them the waiting prompts have been looked for in.
    searched: int = 0


@dataclass
class _Block:
    #: Where the engine has it, once for each copy.
    places: list[Hashable]
    hashes: set[int] = field(default_factory=set)


class _Tie(NamedTuple):
    block: BlockHash
    #: The tokens up to that block's end, or 0 if that is not known.
    depth: int


class Mirror:
    def __init__(self, report: Report, rank: int) -> None:
        self._report, self._rank = report, rank
        self._blocks: dict[BlockHash, _Block] = {}
        self._ties: dict[int, _Tie] = {}
        #: Those that no prompt has claimed, by their place and last block, oldest first.
        self._runs: OrderedDict[tuple[Hashable, BlockHash], _Run] = OrderedDict()
        self._run_bytes = 0
        self._newest: tuple[BlockHash, Hashable] | None = None
        #: The prompts whose ids are known, and whose runs have not come yet.
        self._waiting: dict[Prompt, None] = {}

    # Prompts

    def look_for(self, prompt: Prompt) -> None:
        """Its ids have become known."""
        if not any(self._claim(prompt, run, 0) for run in reversed(list(self._runs.values()))):
            self._waiting[prompt] = None

    def settle(self, prompt: Prompt, computed: bool) -> None:
        """No more events are to be expected for it."""
        self._waiting.pop(prompt, None)
        if computed and self._newest is not None:
            block, place = self._newest
            untied = [each for each in prompt.hashes if each not in self._ties]
            for each in untied:
                self._tie(each, _Tie(block, 0), place)
            self._report.stored(untied, self._rank)

    # Events

    def apply(self, events: Sequence[Event]) -> None:
        grown: dict[int, _Run] = {}
        for event in events:
            if event.type == STORED and not event.is_of_partial_layers:
                if run := self._store(event):
                    grown[id(run)] = run
            elif event.type == REMOVED:
                self._remove(event)
            elif event.type == CLEARED:
                self.forget()
        for run in grown.values():
            for prompt in self._waiting:
                if self._claim(prompt, run, run.searched):
                    del self._waiting[prompt]
                    break
            run.searched = len(run.ids)

    def forget(self) -> None:
        """The cache is empty, or events were lost and nothing can be vouched for."""
        self._report.evicted(list(self._ties), self._rank)
        self._blocks.clear()
        self._ties.clear()
        self._runs.clear()
        self._run_bytes, self._newest = 0, None

    def _store(self, event: Event) -> _Run | None:
        blocks, place, runs = event.block_hashes, event.place, self._runs
        for each in self._blocks.keys() & blocks:
            self._blocks[each].places.append(place)
        if not blocks:
            return None
        self._newest = blocks[-1], place
        if not (ids := packed(event.token_ids)) or event.block_size < 1:
            return None
        parent = event.parent_block_hash
        run = None if parent is None else runs.pop((place, parent), None)
        run = run or _Run(parent, event.block_size, place)
        run.blocks += blocks
        run.ids += ids
        self._drop_run((place, blocks[-1]))
        runs[place, blocks[-1]] = run
        self._run_bytes += len(ids)
        while len(runs) > _MOST_RUNS or self._run_bytes > _MOST_RUN_BYTES:
            self._drop_run(next(iter(runs)))
        return run

    def _remove(self, event: Event) -> None:
        """A run's last block is the first to go."""
        place, evicted = event.place, list[int]()
        for each in event.block_hashes:
            self._drop_run((place, each))
            if self._newest == (each, place):
                self._newest = None
            if (block := self._blocks.get(each)) and place in block.places:
                block.places.remove(place)
                if not block.places:
                    evicted += self._blocks.pop(each).hashes
        for each in evicted:
            del self._ties[each]
        self._report.evicted(evicted, self._rank)

    def _drop_run(self, key: tuple[Hashable, BlockHash]) -> None:
        if (run := self._runs.pop(key, None)) is not None:
            self._run_bytes -= len(run.ids)

    # Where they meet

    def _claim(self, prompt: Prompt, run: _Run, searched: int) -> bool:
        key = run.place, run.blocks[-1]
        if (
            self._runs.get(key) is not run
            or (begin := _place_of(run, prompt.ids, searched)) is None
        ):
            return False
        self._drop_run(key)
        tokens, size, hashes = len(prompt.ids) // _ID_BYTES, run.block_size, prompt.hashes
        last = min((tokens - begin) // size, len(run.blocks)) - 1
        stored = []
        for number, each in enumerate(hashes, 1):
            if (tie := self._ties.get(each)) is None:
                at = min(max((number * tokens // len(hashes) - 1 - begin) // size, 0), last)
                self._tie(each, _Tie(run.blocks[at], begin + (at + 1) * size), run.place)
                stored.append(each)
            elif tie.depth > begin and run.parent is not None:
                # A hash's place is an estimate. This one lay in another prompt's own part.
                self._blocks[tie.block].hashes.remove(each)
                self._tie(each, _Tie(run.parent, begin), run.place)
        self._report.stored(stored, self._rank)
        return True

    def _tie(self, hash: int, tie: _Tie, place: Hashable) -> None:
        self._ties[hash] = tie
        self._blocks.setdefault(tie.block, _Block([place])).hashes.add(hash)


def _place_of(run: _Run, ids: bytes, searched: int) -> int | None:
    """The token of a prompt at which a run begins, if the run has the prompt's last whole block."""
    end = len(ids) - len(ids) % (run.block_size * _ID_BYTES)
    needle = ids[max(end - min(_NEEDLE_TOKENS * _ID_BYTES, len(run.ids)), 0) : end]
    lowest, highest = max(searched - len(needle), 0), min(len(run.ids), end)
    while needle and (at := run.ids.rfind(needle, lowest, highest)) >= 0:
        length = at + len(needle)
        is_whole_blocks = not length % (run.block_size * _ID_BYTES)
        is_rooted = run.parent is not None or length == end
        if is_whole_blocks and is_rooted and ids.endswith(memoryview(run.ids)[:length], 0, end):
            return (end - length) // _ID_BYTES
        highest = length - 1
    return None
