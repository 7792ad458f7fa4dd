"""The forms of the credentials that a control plane checks at run time."""

import secrets

# A facade with API keys of its own asks the control plane only about credentials of these forms.
_ISSUED_KEY_PREFIX = "tp-api-"
_JWT_PREFIX = "e"  # In base64, the start of every JSON object.


def new_issued_key() -> str:
    return _ISSUED_KEY_PREFIX + secrets.token_urlsafe(32)


def is_issued_key(secret: str) -> bool:
    return secret.startswith(_ISSUED_KEY_PREFIX)


def is_jwt(secret: str) -> bool:
    return secret.startswith(_JWT_PREFIX) and secret.count(".") == 2
