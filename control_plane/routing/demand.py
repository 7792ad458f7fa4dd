"""What routing needs to know of a request."""

import math

from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from control_plane.routing.prompt import BLOCK_TOKENS, BYTES_PER_TOKEN, digest_of
from control_plane.routing.queue import Share
from data_plane.access.callers import Caller
from data_plane.contract.other_attempts import marks_of
from data_plane.contract.reach import NO_REACH
from data_plane.contract.requests import generation_of, max_tokens_of, sampling_of
from tokenplane.v1.request_pb2 import PRIORITY_HIGH, PRIORITY_LOW, PRIORITY_NORMAL, Request

#: The route of a chat whose tokens are only counted.
COUNTING = "counting"
_DEFAULT_MAX_TOKENS = 16


class Demand:
    def __init__(self, request: Request, pool: Pool, caller: Caller, now: float) -> None:
        self.request = request
        self.pool = pool
        self.caller = caller
        #: The name of its route, or else that of its model.
        self.public_name = pool.name
        #: "" for chat and completions, "embedding", COUNTING, or the path of a relayed request.
        self.route = _route_of(request)
        digest = digest_of(request, pool.name)
        self.prompt_tokens, self._longest, self.prefix_hashes, self.prompt_hash = digest
        if self.route == COUNTING:  # It computes no prompt, and may have one that fits no context.
            self.prompt_tokens, self._longest, self.prefix_hashes = 1, 1, []
        self.sampling = sampling = sampling_of(request)
        #: `truncate_prompt_tokens`
        self.kept_tokens = (
            request.embedding if self.route == "embedding" else sampling
        ).truncate_prompt_tokens
        if 0 < self.kept_tokens < self._longest:
            # The engine drops the beginning, which is what the hashes stand for.
            self.prompt_tokens = self.prompt_tokens * self.kept_tokens // self._longest
            self.prefix_hashes = []
        self.marks = marks_of(self.prefix_hashes)
        self._max_tokens = limit = max(max_tokens_of(request) or _DEFAULT_MAX_TOKENS, 0)
        self.output_tokens = (limit if sampling.ignore_eos else limit // 2) * max(sampling.n, 1)
        #: The tokens of an answer that is being resumed. They are computed like a prompt.
        self.resumed_tokens = 0
        self.share = share_of(request, caller)
        self.priority = self.share[0]
        #: The data-parallel rank that the client asks for.
        self.rank = request.rank if request.HasField("rank") else None

        self.arrived_at = now
        #: When the request will be ended, whether or not it has its answer.
        self.deadline = math.inf
        #: False once it has been told to go, with or without room in a KV memory.
        self.may_wait_for_kv = True
        #: The engines that had no KV memory for it when it was queued.
        self.crowded = 0
        #: How long it waited for an engine, the last time that it had to.
        self.queued_seconds = 0.0
        #: Whether it has run before, or has waited for KV memory. No overload refuses it then.
        self.is_owed = False

        # The job narrows the choice as its attempts fail.
        #: --max-waiting-time counts from here.
        self.waiting_since = now
        #: Engines to use only if no other could ever take it.
        self.avoided: set[Engine] = set()
        #: Those among them that were merely full, and are as good as any once they have room.
        self.found_full: set[Engine] = set()
        #: Engines never to use.
        self.barred: set[Engine] = set()
        #: Only the engine of this name will do, if set.
        self.engine_name = ""
        #: Only engines with these weights will do, if set.
        self.weights_version: str | None = None
        #: Whether a client is waiting in mid-answer. A client's own word for that does not count.
        self.resumes = False
        #: Whether this replica has seen it break, not just a facade. Only then does it go first.
        self.broke_here = False
        #: Whether it is suspected of crashing engines, and wants one that runs no other suspect.
        self.awaits_trial = False
        #: Only engines with at least this reach will do.
        self.reach: int = NO_REACH
        #: Only engines with a context limit of at least this will do.
        self.least_context = 0

    @property
    def context_tokens(self) -> int:
        """A context that surely holds it: dense text has as few as three bytes to a token."""
        prompt = self._longest * 4 // 3
        if self.kept_tokens:
            prompt = min(prompt, max(self.kept_tokens, 0))
        return prompt + self._max_tokens

    @property
    def session(self) -> str:
        request = self.request
        return request.session or generation_of(request).user or request.embedding.user

    def cost(self, prompt_tokens: int) -> float:
        """What it takes of its team's share in a queue."""
        return (prompt_tokens + self.output_tokens) / self.caller.weight

    def uncached_tokens(self, cached_blocks: int) -> int:
        """What an engine with that much of the prompt computes before the first token."""
        return max(self.prompt_tokens - cached_blocks * BLOCK_TOKENS, 1) + self.resumed_tokens

    def count_resumed_tokens(self) -> None:
        self.resumed_tokens = sum(
            len(choice.token_ids)
            or len(choice.reasoning + choice.text + choice.tool_calls_json) // BYTES_PER_TOKEN
            for choice in generation_of(self.request).resume.choices
        )


def share_of(request: Request, caller: Caller) -> Share:
    """A request can lower the class of its key. Without keys it may choose any."""
    priority = min(filter(None, (request.priority, caller.priority)), default=PRIORITY_NORMAL)
    return min(max(priority, PRIORITY_LOW), PRIORITY_HIGH), caller.team


def _route_of(request: Request) -> str:
    if request.HasField("relay"):
        return request.relay.path or "/"
    if request.HasField("embedding"):
        return "embedding"
    return COUNTING if request.count_tokens else ""
