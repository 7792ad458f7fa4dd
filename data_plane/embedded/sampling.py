"""Stateless token sampling: each token depends only on the seed and the preceding tokens."""

import numpy as np
from numpy.typing import NDArray

from data_plane.embedded.config import Floats
from data_plane.embedded.parameters import Parameters

Scores = NDArray[np.float64]

_GREEDY_BELOW = 1e-5


def sample(
    logits: Floats, tokens: list[int], position: int, parameters: Parameters, seed: int, choice: int
) -> int:
    """Sample the token at `position` of an answer. `tokens` is the prompt plus output so far.

    The generator is keyed by seed, choice and position, so any engine can resume at any position.
    Sampling uses the Gumbel-max trick, so rounding differences between engines change the token
    only when the top two scores are nearly tied.
    """
    scores = _adjusted(logits, tokens, position, parameters)
    if parameters.temperature < _GREEDY_BELOW:
        return int(scores.argmax())
    scores /= parameters.temperature
    scores[scores < _cutoff(scores, parameters)] = -np.inf
    random = np.random.Generator(np.random.PCG64([seed % 2**64, choice, position]))
    return int((scores - np.log(-np.log(random.random(len(scores))))).argmax())


def log_probabilities(logits: Floats, token: int, alternatives: int) -> list[tuple[int, float]]:
    """Return the raw log probability of `token`, followed by those of the most likely tokens."""
    shifted = logits.astype(np.float64) - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    best = np.argpartition(-shifted, alternatives)[:alternatives]
    ranked = sorted(best.tolist(), key=lambda other: -shifted[other])
    return [(each, float(shifted[each])) for each in (token, *ranked)]


def _adjusted(logits: Floats, tokens: list[int], position: int, parameters: Parameters) -> Scores:
    scores = logits.astype(np.float64)
    if (penalty := parameters.repetition_penalty) != 1:
        seen = np.unique(tokens)
        scores[seen] *= np.where(scores[seen] > 0, 1 / penalty, penalty)
    if position and (parameters.presence_penalty or parameters.frequency_penalty):
        generated, counts = np.unique(tokens[-position:], return_counts=True)
        scores[generated] -= parameters.presence_penalty + parameters.frequency_penalty * counts
    scores[list(parameters.logit_bias)] += list(parameters.logit_bias.values())
    if position < parameters.min_tokens:
        scores[list(parameters.end_tokens)] = -np.inf
    return scores


def _cutoff(scores: Scores, parameters: Parameters) -> float:
    """Return the lowest score that passes top_k and then top_p."""
    if parameters.top_k < 1 and parameters.top_p == 1:
        return -np.inf
    ranked = np.sort(scores)[::-1][: max(parameters.top_k, 0) or None]
    mass = np.cumsum(np.exp(ranked - ranked[0]))
    return float(ranked[np.searchsorted(mass, parameters.top_p * mass[-1])])
