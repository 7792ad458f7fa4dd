"""Names of engines, models and request fields: validation, labels and --served-model-name."""

import re
from collections.abc import Collection, Sequence

from data_plane.contract.failure import Failure
from tokenplane.v1.profile_pb2 import Profile

MAX_NAME_CHARACTERS = 256
# The `Profile.kind` of an external API provider. Its models' names start with OUTSIDE_PREFIX, so
# they never share a pool with the fleet's own models.
OUTSIDE = "outside"
OUTSIDE_PREFIX = "outside:"
# Labels in per-model counters: for requests that matched no model, and for models past the
# cardinality limit.
UNKNOWN_MODEL, OTHER_MODELS = "(unknown)", "(other)"
OTHER_FIELDS = "(other)"
_is_field_name = re.compile(r"[A-Za-z0-9_.:\[\]-]{1,64}").fullmatch


def field_label(name: str, known: Collection[str], limit: int) -> str:
    """Return the metric label for a client-chosen field name, with at most `limit` labels."""
    is_kept = name in known or (len(known) < limit and _is_field_name(name))
    return name if is_kept else OTHER_FIELDS


def check_name(name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS or not name.isprintable():
        raise Failure.invalid(
            f"an engine and its models need names of 1 to {MAX_NAME_CHARACTERS} printable "
            f"characters, not {name[:MAX_NAME_CHARACTERS]!r}"
        )


def rename_models(profile: Profile, specs: Sequence[str]) -> None:
    """Apply --served-model-name: PUBLIC=LOCAL, or PUBLIC alone for the first model.

    A model's first public name becomes its name, and any others become aliases. The original name
    keeps working but is not listed.
    """
    renamed: set[str] = set()
    for spec in () if profile.kind == OUTSIDE else specs:
        public, _, local = (part.strip() for part in spec.partition("="))
        for model in profile.models:
            names = (model.name, *model.aliases, *model.hidden_aliases)
            if local in names if local else not model.parent:
                break
        else:
            continue
        if model.name in renamed:
            model.aliases.append(public)
            continue
        renamed.add(public)
        for adapter in profile.models:
            if adapter.parent == model.name:
                adapter.parent = public
        model.local_name = model.local_name or model.name
        model.hidden_aliases.append(model.name)
        model.name = public
