"""A model of a batching engine that sends every token, on any clock.

Like vLLM, it queues what exceeds its slots or its KV memory in arrival order. A step decodes one
token of each running answer and prefills a chunk of the admitted prompts, and a cancellation takes
effect only when the step ends. Four bytes are a token.
"""

import re
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

from xxhash import xxh3_64_intdigest

from control_plane.simulator.memory import BlockPool
from data_plane.runtime.clock import Clock

MODEL = "simulated"
#: The text of every generated token.
TOKEN = " tok"
_BLOCK_TOKENS = 128
_LINE = re.compile(rb"#line (\d+)#")


@dataclass(frozen=True)
class Speeds:
    slots: int = 32
    step_seconds: float = 0.02
    #: What each running answer adds to a step.
    seconds_per_request: float = 0.0
    prefill_rate: float = 20_000
    chunk_tokens: int = 8192
    cache_tokens: int = 1_000_000


@dataclass(eq=False)
class Work:
    prompt: bytes
    max_tokens: int
    #: Called with each token, and with whether it is the last.
    on_token: Callable[[bool], object]
    generated: int = 0
    cached_tokens: int = 0
    to_prefill: int = 0
    is_cancelled: bool = False
    blocks: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        #: The number of a batch's line, or None for an interactive request.
        self.line = int(found[1]) if (found := _LINE.search(self.prompt)) else None

    @property
    def prompt_tokens(self) -> int:
        return max(len(self.prompt) // 4, 1)


class SteppingEngine:
    def __init__(self, speeds: Speeds, clock: Clock) -> None:
        self.speeds, self._clock = speeds, clock
        self.waiting: deque[Work] = deque()
        self.running: list[Work] = []
        #: The time for which slots were occupied, by whether that was for a batch.
        self.slot_seconds = {False: 0.0, True: 0.0}
        #: The tokens that were generated for each line of a batch, over all its attempts.
        self.generated = Counter[int]()
        #: Of the interactive prompts: their tokens, and how many of them were cached.
        self.prompt_tokens = self.cached_tokens = 0
        self._memory = BlockPool(speeds.cache_tokens // _BLOCK_TOKENS)
        self._is_stepping = False
        #: The running and the waiting requests when the latest step was scheduled.
        self.gauges = 0, 0

    @property
    def kv_usage(self) -> float:
        blocks = {block for work in self.running for block in work.blocks}
        return len(blocks) * _BLOCK_TOKENS / self.speeds.cache_tokens

    def submit(self, work: Work) -> None:
        self.waiting.append(work)
        if not self._is_stepping:
            self._is_stepping = True
            self._clock.call_later(0, self._begin_step)

    def cancel(self, work: Work) -> None:
        work.is_cancelled = True
        if work in self.waiting:
            self.waiting.remove(work)

    def _begin_step(self) -> None:
        speeds, budget = self.speeds, self.speeds.chunk_tokens
        while self.waiting and len(self.running) < speeds.slots and self._admit(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        self.gauges = len(self.running), len(self.waiting)
        for work in self.running:
            spent = min(work.to_prefill, budget)
            work.to_prefill, budget = work.to_prefill - spent, budget - spent
        seconds = speeds.step_seconds + speeds.seconds_per_request * len(self.running)
        seconds += (speeds.chunk_tokens - budget) / speeds.prefill_rate
        self._clock.call_later(seconds, lambda: self._end_step(seconds))

    def _end_step(self, seconds: float) -> None:
        for work in list(self.running):
            self.slot_seconds[work.line is not None] += seconds
            if not work.to_prefill:
                work.generated += 1
                if work.line is not None:
                    self.generated[work.line] += 1
                if not work.is_cancelled:
                    work.on_token(work.generated == work.max_tokens)
            if work.is_cancelled or work.generated == work.max_tokens:
                self.running.remove(work)
                self._memory.unpin(work.blocks, last_is_full=True)
        self._is_stepping = bool(self.running or self.waiting)
        if self._is_stepping:
            self._begin_step()
        else:
            self.gauges = 0, 0

    def _admit(self, work: Work) -> bool:
        """Allocate the prompt and the whole answer. Only the prompt's blocks are ever reused."""
        size, prompt = 4 * _BLOCK_TOKENS, work.prompt
        texts = (prompt[at : at + size] for at in range(0, len(prompt) - size + 1, size))
        chain = accumulate(texts, lambda last, text: xxh3_64_intdigest(text, last), initial=0)
        shared = list(chain)[1:]
        count = -(-(work.prompt_tokens + work.max_tokens) // _BLOCK_TOKENS) - len(shared)
        own = xxh3_64_intdigest(prompt, work.max_tokens)
        blocks = shared + [own + n for n in range(count)]
        if not self._memory.fits(blocks):
            return False
        work.cached_tokens = min(self._memory.found(shared) * _BLOCK_TOKENS, work.prompt_tokens - 1)
        work.to_prefill, work.blocks = work.prompt_tokens - work.cached_tokens, blocks
        self._memory.pin(blocks)
        if work.line is None:
            self.prompt_tokens += work.prompt_tokens
            self.cached_tokens += work.cached_tokens
        return True
