"""Keeps requests from reusing KV of earlier weights that may still be in an engine's prefix cache.

vLLM clears its cache only in dev mode, and identifies an adapter's blocks by its name and path,
although the files may have changed. A new `cache_salt` makes such blocks unreachable, and the
engine evicts them in time.
"""

import hashlib
import secrets

from data_plane.contract.requests import cache_salted_body
from data_plane.sdk.attempt import Attempt

_ALL_MODELS = ""


class StaleCache:
    def __init__(self) -> None:
        #: By the engine's name for a model: a random value that changes at each invalidation.
        self._epochs: dict[str, str] = {}

    def invalidate(self, model: str = _ALL_MODELS) -> None:
        self._epochs[model] = secrets.token_hex(8)

    def avoid(self, attempt: Attempt) -> None:
        """Derive a new salt from the request's, if its model's cache has been invalidated."""
        if not self._epochs:
            return
        epoch = self._epochs.get(_ALL_MODELS, "") + self._epochs.get(attempt.model, "")
        if epoch and (body := cache_salted_body(attempt.request)) is not None:
            body.cache_salt = hashlib.sha256(f"{epoch}:{body.cache_salt}".encode()).hexdigest()[:32]
