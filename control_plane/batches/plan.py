"""Validates an input file, and decides the order in which its lines run.

Lines whose prompts share a prefix should run together, while an engine still caches that prefix.
Each prompt is cut into blocks, and the lines are sorted by their sequences of block hashes. That is
a depth-first walk of the prompts' prefix tree, for 1/64 of the memory that the prompts would take:

    system A, document 1, question x
    system A, document 1, question y
    system A, document 2, question x
    system B, document 1, question x

The lines of each model form a lane, so that a model without engines does not hold up the others.
"""

from array import array
from collections.abc import AsyncIterable, Sequence
from typing import NamedTuple

from xxhash import xxh3_128_digest, xxh32_digest

from control_plane.batches import lines
from data_plane.contract.batches import MAX_LINES, Endpoints
from data_plane.runtime.large import off_loop
from tokenplane.v1.batch_pb2 import BatchError

MAX_ERRORS = 100
_BLOCK_BYTES = 256
# The lines of any further models share the lane of the model "".
_MAX_LANES = 32
_MAX_MODEL_CHARACTERS = 256


class Plan(NamedTuple):
    #: Where each line is in the file. A line's position is its index in these.
    offsets: Sequence[int]
    sizes: Sequence[int]
    #: For each model, the positions of its lines in running order.
    lanes: dict[str, Sequence[int]]
    #: If there are any, the file must not run.
    errors: list[BatchError]


async def plan_of(
    pages: AsyncIterable[bytes], endpoint: str, endpoints: Endpoints, max_line_bytes: int
) -> Plan:
    planner = _Planner(endpoint, endpoints, max_line_bytes)
    async for group in lines.split(pages, max_line_bytes):
        if not await off_loop(planner.add, group):
            break
    return await off_loop(planner.plan)


class _Planner:
    def __init__(self, endpoint: str, endpoints: Endpoints, max_line_bytes: int) -> None:
        self._endpoint, self._endpoints, self._max_line_bytes = endpoint, endpoints, max_line_bytes
        self._offsets, self._sizes = array("I"), array("I")
        self._sort_keys: list[bytes] = []
        self._lanes: dict[str, list[int]] = {}
        # The number of the line that has each custom_id, by the id's hash.
        self._numbers: dict[bytes, int] = {}
        self._errors: list[BatchError] = []

    def add(self, group: list[lines.RawLine]) -> bool:
        """Return whether to read on."""
        for raw in group:
            try:
                self._add(raw)
            except lines.InvalidLine as invalid:
                message = f"line {raw.number} {invalid.message}"
                self._errors.append(
                    BatchError(
                        code=invalid.code, message=message, param=invalid.param, line=raw.number
                    )
                )
                if len(self._errors) == MAX_ERRORS or len(self._offsets) == MAX_LINES:
                    return False
        return True

    def _add(self, raw: lines.RawLine) -> None:
        if len(self._offsets) == MAX_LINES:
            why = f"is beyond the limit of {MAX_LINES:,} requests in a file; split the file"
            raise lines.InvalidLine("too_many_tasks", why)
        if raw.text is None:
            why = f"is over the limit of {self._max_line_bytes:,} bytes (--max-body-bytes)"
            raise lines.InvalidLine("line_too_large", why)
        line = lines.parse(raw.text, self._endpoint)
        first = self._numbers.setdefault(xxh3_128_digest(line.custom_id.encode()), raw.number)
        if first != raw.number:
            why = f"repeats the custom_id {line.custom_id[:100]!r} of line {first}"
            raise lines.InvalidLine("duplicate_custom_id", why, "custom_id")
        model, prompt = self._endpoints.prompt_of(self._endpoint, line.body)
        model = model[:_MAX_MODEL_CHARACTERS]
        if model not in self._lanes and len(self._lanes) >= _MAX_LANES:
            model = ""
        self._lanes.setdefault(model, []).append(len(self._offsets))
        self._offsets.append(raw.offset)
        self._sizes.append(len(raw.text))
        # Only whole blocks count, so lines with short prompts keep the file's order.
        ends = range(_BLOCK_BYTES, len(prompt) + 1, _BLOCK_BYTES)
        self._sort_keys.append(b"".join([xxh32_digest(prompt[x - _BLOCK_BYTES : x]) for x in ends]))

    def plan(self) -> Plan:
        if not (self._offsets or self._errors):
            self._errors.append(BatchError(code="empty_file", message="the file has no requests"))
        lanes: dict[str, Sequence[int]] = {
            model: array("I", sorted(positions, key=self._sort_keys.__getitem__))
            for model, positions in self._lanes.items()
        }
        return Plan(self._offsets, self._sizes, lanes, self._errors)
