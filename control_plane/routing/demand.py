"""`Demand`: one request's requirements on one model, which is the input of a placement."""

import math

from msgspec import Struct

from control_plane.admission.facts import RequestFacts
from control_plane.admission.prompt import BLOCK_TOKENS, PromptDigest
from control_plane.fleet.engine import Engine
from control_plane.fleet.registry import Pool
from data_plane.contract.resume_capability import REGENERATE_ONLY


class Demand(Struct, frozen=True):
    """After a failed attempt, the job replaces its demand by a copy that allows fewer engines."""

    facts: RequestFacts
    prompt: PromptDigest
    pool: Pool
    #: The name of the request's route, if it has one, or else that of its model.
    public_name: str
    arrived_at: float
    #: When the request times out.
    deadline: float = math.inf
    #: If set, the engine that stores the response that the request refers to.
    engine_name: str = ""

    # Set after a failed attempt.

    #: Engines to use only if no other could ever take the request.
    avoided: frozenset[Engine] = frozenset()
    #: Engines never to use.
    barred: frozenset[Engine] = frozenset()
    min_context: int = 0

    # Set when the client already has part of the answer.

    weights_version: str | None = None
    #: The `Abilities.reach` that an engine needs in order to continue the answer.
    resume_capability: int = REGENERATE_ONLY
    #: The tokens of the partial answer. They are prefilled along with the prompt.
    resumed_tokens: int = 0
    #: Whether a client is waiting in mid-answer, according to this replica or a facade. Such a
    #: request is never held. A client cannot claim this for itself.
    resumes: bool = False
    #: Whether this replica saw the answer break. Only then does it go to the front of the queue.
    interrupted_here: bool = False

    @property
    def context_tokens(self) -> int:
        """A context size that surely fits: dense text has as few as three bytes per token."""
        prompt = self.prompt.longest * 4 // 3
        if kept := self.facts.truncate_prompt_tokens:
            prompt = min(prompt, max(kept, 0))
        return prompt + self.facts.max_tokens

    def uncached_tokens(self, cached_blocks: int) -> int:
        """The tokens to prefill on a target that has so many of the prompt's blocks."""
        return max(self.prompt.tokens - cached_blocks * BLOCK_TOKENS, 1) + self.resumed_tokens
