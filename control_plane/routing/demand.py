"""What routing needs to know of a request."""

import xxhash

from control_plane.engine import Engine
from control_plane.registry import Pool
from data_plane.transport.access import Caller
from data_plane.transport.requests import max_tokens_of, sampling_of
from tokenplane.v1.request_pb2 import Request

_BLOCK_BYTES = 512


class Demand:
    def __init__(self, request: Request, pool: Pool, caller: Caller, now: float) -> None:
        self.request = request
        self.pool = pool
        self.caller = caller
        prompt = (
            request.relay.prompt
            or "".join(
                [each.content for each in request.chat.messages]
                + [each.text for each in request.completion.prompts]
            ).encode()
        )
        self.prompt_tokens = len(prompt) // 4
        limit = max(max_tokens_of(request) or 16, 0)
        self.output_tokens = limit if sampling_of(request).ignore_eos else limit // 2
        self.prefix_hashes: list[int] = []
        chained = xxhash.xxh3_64_intdigest(pool.name.encode())
        for at in range(0, min(len(prompt), 1 << 20), _BLOCK_BYTES):
            chained = xxhash.xxh3_64_intdigest(prompt[at : at + _BLOCK_BYTES], chained)
            self.prefix_hashes.append(chained)
        # A request can lower the class of its key. Without keys it may choose any.
        classes = [each for each in (request.priority, caller.priority) if each]
        self.priority = min(classes, default=2)

        # The job narrows the choice as its attempts fail.
        #: --max-waiting-time counts from here.
        self.waiting_since = now
        #: Engines to use only if no other could ever take it.
        self.avoided: set[Engine] = set()
        #: Engines never to use.
        self.barred: set[Engine] = set()
        #: Only the engine of this name will do, if set.
        self.engine_name = ""
        #: Only engines with these weights will do, if set.
        self.weights_version: str | None = None
        #: Only engines that can resume will do.
        self.resumes = False
        #: Only engines with a context limit of at least this will do.
        self.least_context = 0
