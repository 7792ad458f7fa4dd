"""The mirror of KV events, against a block pool that publishes them as vLLM does."""

from collections import OrderedDict
from random import Random

import msgspec
import pytest

from data_plane.sidecar.parts.kv_source import Source
from data_plane.sidecar.probe.kv_events.batch import (
    CLEARED,
    REMOVED,
    STORED,
    Event,
    packed,
    read_batch,
)
from data_plane.sidecar.probe.kv_events.mirror import Mirror, Prompt
from data_plane.sidecar.upstream.address import Address

HASH_TOKENS = 32


class Index(set):
    def stored(self, hashes, rank):
        self.update(hashes)

    def evicted(self, hashes, rank):
        self.difference_update(hashes)

    def match(self, ids):
        hashes = chain(ids, HASH_TOKENS)
        return next((at for at, each in enumerate(hashes) if each not in self), len(hashes))


def chain(ids, size):
    return [hash((size, *ids[:end])) for end in range(size, len(ids) + 1, size)]


class Pool:
    def __init__(self, tokens, block_size):
        self.size, self.most, self.blocks = block_size, tokens // block_size, OrderedDict()

    def cached(self, ids):
        blocks = chain(ids, self.size)
        return next((at for at, x in enumerate(blocks) if x not in self.blocks), len(blocks))

    def compute(self, ids, blocks_at_once):
        """The batches of events."""
        blocks, found, size = chain(ids, self.size), self.cached(ids), self.size
        for each in reversed(blocks):
            self.blocks[each] = None
            self.blocks.move_to_end(each)
        gone = [self.blocks.popitem(False)[0] for _ in range(len(self.blocks) - self.most)]
        yield [Event(REMOVED, gone)]
        for at in range(found, len(blocks), blocks_at_once):
            own = blocks[at : at + blocks_at_once]
            tokens = ids[at * size : (at + len(own)) * size]
            yield [Event(STORED, own, blocks[at - 1] if at else None, tokens, size)]


@pytest.mark.parametrize("block_size", [1, 16])
@pytest.mark.parametrize("seed", range(5))
def test_the_index_has_what_the_engine_has(seed, block_size):
    rng, pool, index = Random(seed), Pool(1500, block_size), Index()
    mirror, prompts = Mirror(index, 0), [[]]
    for _ in range(40):
        before = rng.choice(prompts[-6:])
        ids = before[: rng.choice([0, len(before) // 2, 500])]
        ids += [rng.randrange(50) for _ in range(rng.randrange(64, 200))]
        prompts.append(ids)
        prompt, ids_come_first = Prompt(chain(ids, HASH_TOKENS), packed(ids)), rng.random() < 0.5
        if ids_come_first:
            mirror.look_for(prompt)
        answer = [rng.randrange(50) for _ in range(rng.randrange(40))]
        for events in pool.compute(ids + answer, rng.choice([1, 5, 1000])):
            mirror.apply(events)
        if not ids_come_first:
            mirror.look_for(prompt)
        assert not mirror._waiting
        for each in prompts[-12:]:
            error = index.match(each) * HASH_TOKENS - pool.cached(each) * block_size
            assert abs(error) < 2 * HASH_TOKENS + block_size
    mirror.apply([Event(CLEARED)])
    assert not (index or mirror._blocks)


def stored(blocks, **fields):
    return Event(STORED, blocks, None, list(range(32 * len(blocks))), 32, **fields)


def test_a_prefix_stays_while_it_is_anywhere_and_sliding_windows_do_not_count():
    mirror = Mirror(index := Index(), 0)
    mirror.look_for(Prompt([7], packed(list(range(32)))))
    window = {"medium": "GPU", "group_idx": 1}
    mirror.apply([stored([1], kv_cache_spec_kind="sliding_window", **window)])
    assert not index
    mirror.apply([stored([1], medium="GPU")])
    mirror.apply([Event(STORED, [1], medium="CPU"), Event(REMOVED, [1], **window)])
    mirror.apply([Event(REMOVED, [1], medium="GPU")])
    assert index == {7}
    mirror.apply([Event(REMOVED, [1], medium="CPU")])
    assert not index


def test_a_prompt_without_ids_lasts_as_long_as_the_newest_block():
    mirror = Mirror(index := Index(), 0)
    mirror.apply([stored([1, 2])])
    mirror.settle(Prompt([7, 8]), computed=True)
    mirror.settle(Prompt([9]), computed=False)
    assert index == {7, 8}
    mirror.apply([Event(REMOVED, [2])])
    assert not index


def test_both_encodings_are_read():
    as_map = {"type": STORED, "block_hashes": [b"a"], "token_ids": [5], "block_size": 1, "new": 1}
    as_array = [STORED, [b"a"], None, [5], 1]
    for batch in [0.5, [as_map], 0], [0.5, [as_array]], {"ts": 0.5, "events": [as_map]}:
        assert read_batch(msgspec.msgpack.encode(batch)) == [Event(STORED, [b"a"], None, [5], 1)]


@pytest.mark.parametrize("batch", [5, [], [0, 5], [0, [[]]], [0, [[[]]]], [0, [{"type": 5}]], {}])
def test_anything_else_is_refused(batch):
    with pytest.raises(ValueError, match="not a batch of KV events"):
        read_batch(msgspec.msgpack.encode(batch))


def test_an_address_for_any_host_becomes_the_engines_and_each_rank_has_the_next_port():
    config = {"publisher": "zmq", "replay_endpoint": "tcp://10.0.0.2:7000"}
    second = Source.of(config).for_ranks(2)[1].with_engine_host(Address.parse("http://[::1]:8000"))
    assert second == Source("tcp://[::1]:5558", "tcp://10.0.0.2:7001")
    assert Source.of({"publisher": "null"}) is Source.of("zmq") is None
