"""The events through which an engine reports one replica's attempts to the other replicas."""

from collections.abc import Sequence

from tokenplane.v1.engine_pb2 import OtherAttempt, Start

# Routing tracks a prompt in KV memory by a sample of its block hashes: one in this many.
BLOCKS_PER_SAMPLE = 8
# How long an engine batches these events. Until they arrive, replicas route without them.
GATHER_SECONDS = 0.002


def sampled_hashes(prefix_hashes: Sequence[int]) -> list[int]:
    return list(prefix_hashes[BLOCKS_PER_SAMPLE - 1 :: BLOCKS_PER_SAMPLE])


def began(id: int, start: Start) -> OtherAttempt:
    facts = OtherAttempt.Began(
        marks=sampled_hashes(start.prefix_hashes),
        prompt_tokens=start.prompt_tokens,
        prefill_tokens=start.prefill_tokens,
        rank=start.rank,
        waited_seconds=start.waited_seconds,
    )
    return OtherAttempt(id=id, began=facts)


def first_token(id: int) -> OtherAttempt:
    return OtherAttempt(id=id, first_token=OtherAttempt.FirstToken())


def ended(id: int, computed: bool, completion_tokens: int) -> OtherAttempt:
    facts = OtherAttempt.Ended(computed=computed, completion_tokens=completion_tokens)
    return OtherAttempt(id=id, ended=facts)
