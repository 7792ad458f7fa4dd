"""What an engine tells each replica of the attempts of the others."""

from collections.abc import Sequence

from tokenplane.v1.engine_pb2 import OtherAttempt, Start

#: Routing follows a prompt through a KV memory by its marks: one of its hashes in so many.
BLOCKS_PER_MARK = 8
#: An engine collects these messages for so long. Until they arrive, replicas decide unaware.
GATHER_SECONDS = 0.002


def marks_of(prefix_hashes: Sequence[int]) -> list[int]:
    return list(prefix_hashes[BLOCKS_PER_MARK - 1 :: BLOCKS_PER_MARK])


def began(id: int, start: Start) -> OtherAttempt:
    facts = OtherAttempt.Began(
        marks=marks_of(start.prefix_hashes),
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
