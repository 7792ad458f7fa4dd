"""Ids of responses that an engine stores, signed so that any replica can check their owner.

Engines know nothing of teams, and the router's own record of owners does not survive a restart. So
a client with a key gets an id that carries the proof:

    resp_1a2b  _tp  3f9c01d2  5be0...(32 digits)
    engine's id     model     MAC of all that precedes it, under the team's key

The control plane derives the team's key and checks ids. The sidecar signs the ids in the engine's
replies, and removes the suffix from ids on their way to the engine.
"""

import hmac
import re

import xxhash

_MAC_DIGITS = 32
_SIGNED = re.compile(rf"(.+)_tp([0-9a-f]{{8}})[0-9a-f]{{{_MAC_DIGITS}}}", re.DOTALL)


def sign_id(engine_id: str, model: str, key: bytes) -> str:
    """`model` is the engine's own name for the model that wrote the response."""
    unsigned = f"{engine_id}_tp{model_tag(model)}"
    return unsigned + _mac(unsigned, key)


def is_signed_with(id: str, key: bytes) -> bool:
    if not (key and _SIGNED.fullmatch(id)):
        return False
    return hmac.compare_digest(id[-_MAC_DIGITS:], _mac(id[:-_MAC_DIGITS], key))


def engine_id_of(id: str) -> str:
    return signed[1] if (signed := _SIGNED.fullmatch(id)) else id


def model_tag_in(id: str) -> str:
    return signed[2] if (signed := _SIGNED.fullmatch(id)) else ""


def model_tag(model: str) -> str:
    return xxhash.xxh32_hexdigest(model.encode())


def _mac(unsigned: str, key: bytes) -> str:
    return hmac.digest(key, unsigned.encode(), "sha256").hex()[:_MAC_DIGITS]
