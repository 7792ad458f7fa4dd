"""Translates one rank's KV block events into stores and evictions of the router's prefix hashes.

The engine hashes blocks of tokens, while the router hashes blocks of text. A prompt's token ids
connect the two. Consecutively stored blocks form a *run*. When a run matches the end of a prompt,
each of the prompt's new hashes is *linked* to the block at the same relative position, and is
reported as stored. When the engine removes that block, the hash is reported as evicted. Only linked
blocks are tracked, which is a small part of the cache.

If a prompt was computed but its token ids or its run are unknown, its hashes are linked to the
newest block. An LRU cache evicts both at about the same time.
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
# A run is located by this many of a prompt's last tokens, and then compared in full.
_NEEDLE_TOKENS = 16
_MAX_RUNS, _MAX_RUN_BYTES = 1024, 8 << 20


@dataclass(eq=False)
class Prompt:
    hashes: Sequence[int]
    #: The prompt's packed token ids, once they are known.
    ids: bytes = b""


@dataclass
class _Run:
    parent: BlockHash | None
    block_size: int
    place: Hashable
    blocks: list[BlockHash] = field(default_factory=list)
    ids: bytearray = field(default_factory=bytearray)
    #: How many bytes of `ids` have already been searched for the waiting prompts.
    searched: int = 0


@dataclass
class _Block:
    #: The location of each copy of the block.
    places: list[Hashable]
    hashes: set[int] = field(default_factory=set)


class _Link(NamedTuple):
    block: BlockHash
    #: The number of tokens up to the end of that block, or 0 if it is unknown.
    depth: int


class Mirror:
    def __init__(self, report: Report, rank: int) -> None:
        self._report, self._rank = report, rank
        self._blocks: dict[BlockHash, _Block] = {}
        self._links: dict[int, _Link] = {}
        #: The runs that match no prompt yet, by location and last block, oldest first.
        self._runs: OrderedDict[tuple[Hashable, BlockHash], _Run] = OrderedDict()
        self._run_bytes = 0
        self._newest: tuple[BlockHash, Hashable] | None = None
        #: The prompts whose token ids are known, but whose runs have not arrived.
        self._waiting: dict[Prompt, None] = {}

    # Prompts

    def look_for(self, prompt: Prompt) -> None:
        """Match a prompt, whose token ids are now known, with a stored or future run."""
        if not any(self._claim(prompt, run, 0) for run in reversed(list(self._runs.values()))):
            self._waiting[prompt] = None

    def settle(self, prompt: Prompt, computed: bool) -> None:
        """Stop waiting for a prompt's events, and link its remaining hashes to the newest block."""
        self._waiting.pop(prompt, None)
        if computed and self._newest is not None:
            block, place = self._newest
            unlinked = [each for each in prompt.hashes if each not in self._links]
            for each in unlinked:
                self._link(each, _Link(block, 0), place)
            self._report.stored(unlinked, self._rank)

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
        """Evict everything, because the cache was cleared or events were lost."""
        self._report.evicted(list(self._links), self._rank)
        self._blocks.clear()
        self._links.clear()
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
        while len(runs) > _MAX_RUNS or self._run_bytes > _MAX_RUN_BYTES:
            self._drop_run(next(iter(runs)))
        return run

    def _remove(self, event: Event) -> None:
        """The engine evicts a run's last block first, so removing that block drops the run."""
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
            del self._links[each]
        self._report.evicted(evicted, self._rank)

    def _drop_run(self, key: tuple[Hashable, BlockHash]) -> None:
        if (run := self._runs.pop(key, None)) is not None:
            self._run_bytes -= len(run.ids)

    # Matching prompts with runs

    def _claim(self, prompt: Prompt, run: _Run, searched: int) -> bool:
        key = run.place, run.blocks[-1]
        if (
            self._runs.get(key) is not run
            or (begin := _offset_of(run, prompt.ids, searched)) is None
        ):
            return False
        self._drop_run(key)
        tokens, size, hashes = len(prompt.ids) // _ID_BYTES, run.block_size, prompt.hashes
        last = min((tokens - begin) // size, len(run.blocks)) - 1
        stored = []
        for number, each in enumerate(hashes, 1):
            if (link := self._links.get(each)) is None:
                at = min(max((number * tokens // len(hashes) - 1 - begin) // size, 0), last)
                self._link(each, _Link(run.blocks[at], begin + (at + 1) * size), run.place)
                stored.append(each)
            elif link.depth > begin and run.parent is not None:
                # Positions are estimates, and this hash was linked to a block beyond the shared
                # prefix. Move it to the last shared block.
                self._blocks[link.block].hashes.remove(each)
                self._link(each, _Link(run.parent, begin), run.place)
        self._report.stored(stored, self._rank)
        return True

    def _link(self, hash: int, link: _Link, place: Hashable) -> None:
        self._links[hash] = link
        self._blocks.setdefault(link.block, _Block([place])).hashes.add(hash)


def _offset_of(run: _Run, ids: bytes, searched: int) -> int | None:
    """The token offset in a prompt at which a run begins.

    None unless the run contains the prompt's last full block.
    """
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
