"""Validates sampling parameter ranges, for engines without an HTTP server that does so."""

import math

from data_plane.contract.failure import Failure
from tokenplane.v1.request_pb2 import Sampling

_RANGES = {
    "max_tokens": (1, math.inf),
    "max_completion_tokens": (1, math.inf),
    "min_tokens": (0, math.inf),
    "n": (1, math.inf),
    "temperature": (0, 2),
    "top_p": (0, 1),
    "top_k": (-1, math.inf),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


def check_ranges(sampling: Sampling) -> None:
    """Raise Failure, naming the first parameter that is out of range."""
    for field, value in sampling.ListFields():
        if bounds := _RANGES.get(field.name):
            check_range(field.name, value, *bounds)
    for entry in sampling.logit_bias:
        check_range("logit_bias", entry.bias, -100, 100)


def check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:  # Written so that NaN fails.
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise Failure.invalid(f"{name} must be {bounds}, not {value}", name)
