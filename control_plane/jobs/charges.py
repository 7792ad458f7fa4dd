"""Charges a request's tokens to its team's quotas and usage.

While a request runs, the quotas carry an estimate of its prompt plus the tokens generated so far,
so that many concurrent requests cannot slip past a limit. At the end, the engine's usage replaces
the estimate. A cancelled request has no such usage. It pays for the tokens that were generated, and
for its prompt: as the engine counted it, if that was reported early, or else as estimated from the
model's other prompts. A request that failed before its first token is free.

Cached prompt tokens count at the team's `cached_token_weight`. Until the engine reports them, they
are estimated from the team's earlier prompts.
"""

from control_plane.admission.facts import Operation
from control_plane.jobs.records import JobRecord
from control_plane.teams.quota import moving_average
from control_plane.teams.quotas import Quotas
from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error

# In a shorter prompt, the chat template's own tokens outweigh the error of the estimate.
_LONG_PROMPT = 512
_MIN_RATIO, _MAX_RATIO = 0.5, 3.0
_MAX_MODELS = 1000
_MAX_TEAMS = 10_000
_GIVEN_UP = (error.REASON_CANCELLED, error.REASON_TIMEOUT)


class Charges:
    def __init__(self, quotas: Quotas) -> None:
        self.quotas = quotas
        #: By model: real tokens per estimated token, and the tokens that its template adds.
        self._ratios: dict[str, float] = {}
        self._overheads: dict[str, float] = {}
        #: By team that has a weight for them: the share of its prompt tokens that are cached.
        self._cached_shares: dict[str, float] = {}

    def update(self, job: JobRecord, output_tokens: int) -> int:
        """Charge a running job's quotas by estimate. Returns their total charge so far."""
        prompt, caller = self._prompt_of(job), job.caller
        if caller.cached_token_weight != 1:
            prompt = _weighted(job, prompt, prompt * self._cached_shares.get(caller.owner, 0))
        return self._charge(job, prompt + output_tokens)

    def settle(
        self, job: JobRecord, failure: Failure | None, was_running: bool
    ) -> tuple[int, int, int] | None:
        """Make the final charge, and return its prompt, cached and output tokens. None if free."""
        charge = None
        if (usage := job.usage) is not None and (prompt := usage.prompt_tokens):
            charge = prompt, usage.cached_tokens, usage.completion_tokens
            self._learn(job, prompt)
        elif failure is None:
            has_tokens = job.facts.operation in (Operation.GENERATE, Operation.EMBED)
            charge = (self._prompt_of(job), 0, job.past_deltas) if has_tokens else (0, 0, 0)
        elif failure.reason == error.REASON_SHUTTING_DOWN:
            pass  # The replica that finishes the answer charges all of it.
        elif (job.streamed and job.past_deltas) or (was_running and failure.reason in _GIVEN_UP):
            charge = self._prompt_of(job), 0, job.past_deltas
        total, is_background = 0, job.facts.is_background
        if charge:
            total = self._total(job, *charge)
            self.quotas.book.add(job.caller, job.model, charge, total, is_background)
        if job.quotas:
            self._charge(job, total)
            seconds = None if failure else self.quotas.clock.now() - job.arrived_at
            self.quotas.leave(job.quotas, is_background, total, seconds)
        return charge

    def _total(self, job: JobRecord, prompt: int, cached: int, output: int) -> int:
        """What an ended request counts against limits."""
        if job.caller.cached_token_weight == 1:
            return prompt + output
        if job.usage is not None and job.usage.prompt_tokens:
            shares, team = self._cached_shares, job.caller.owner
            if len(shares) > _MAX_TEAMS:
                shares.clear()
            shares[team] = moving_average(shares.get(team, 0), min(cached / prompt, 1))
        elif job.past_attempts:  # The engine has reported nothing, so use what routing expected.
            cached = job.past_attempts[0].expected_cached_tokens
        return _weighted(job, prompt, cached) + output

    def _charge(self, job: JobRecord, total: int) -> int:
        if total != job.charged_tokens:
            self.quotas.charge(job.quotas, total - job.charged_tokens)
        return total

    def _prompt_of(self, job: JobRecord) -> int:
        ratio, overhead = self._ratios.get(job.model, 1), self._overheads.get(job.model, 0)
        return job.counted_prompt or round(job.demand.prompt.tokens * ratio + overhead)

    def _learn(self, job: JobRecord, real: int) -> None:
        if job.facts.operation is not Operation.GENERATE:
            return
        model, estimate = job.model, job.demand.prompt.tokens
        if estimate < _LONG_PROMPT:
            known, seen = self._overheads, min(max(real - estimate, 0.0), _LONG_PROMPT)
        else:
            known, seen = self._ratios, min(max(real / estimate, _MIN_RATIO), _MAX_RATIO)
        if len(known) > _MAX_MODELS:
            known.clear()
        known[model] = moving_average(known.get(model, 0), seen)


def _weighted(job: JobRecord, prompt: int, cached: float) -> int:
    return round(prompt - min(cached, prompt) * (1 - job.caller.cached_token_weight))
