"""`tokenplane key`: generates an API key. The config file gets only its hash."""

import json
import secrets
import sys

from data_plane.access.callers import digest_of
from data_plane.runtime.options import UsageError
from data_plane.runtime.settings import check_names
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import KeySettings, OutputSettings
from tokenplane.config.truncation import END_MARKER


def key(config: Configuration) -> None:
    settings = config.get(KeySettings)
    fields = {"name": settings.key_name} | ({"team": settings.team} if settings.team else {})
    for what, name in zip(("key", "team"), fields.values(), strict=False):
        try:
            check_names(what, [name])
        except ValueError as problem:
            raise UsageError(str(problem)) from None
        if "," in name:
            raise UsageError(f"the name of a {what} cannot contain a comma")
    secret = f"tp-{secrets.token_urlsafe(32)}"
    fields["key_sha256"] = digest_of(secret).hex()
    if config.get(OutputSettings).json:
        print(json.dumps({"key": secret} | fields))
        return
    # The key goes to standard error, so that standard output can be appended to the config file.
    print(f"API key (shown only once): {secret}", file=sys.stderr, flush=True)
    print("\n[[api_key]]")
    for field, value in fields.items():
        print(f"{field} = {json.dumps(value, ensure_ascii=False)}")
    if not settings.team:  # Otherwise a reload could take the table for one that lost its team.
        print(END_MARKER)
