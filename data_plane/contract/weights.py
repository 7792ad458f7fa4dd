"""Derives each model's weights version, which decides whether two engines can share an answer.

An engine reports where each model's weights came from (`Model.weights_identity`). An operator can
also declare a version for the whole engine (`Profile.weights_version`), which overrides the
identities of its base models. An adapter's version combines its base model's with its own identity:

    declared   identity of base   identity of adapter   version
    v2         /models/a                                v2
               /models/a                                auto-<hash of /models/a>
    v2         /models/a          /adapters/sql         v2+<hash of /adapters/sql>

Clients see the version, so it contains a hash rather than a path on the operator's machines.
"""

import hashlib

from tokenplane.v1.profile_pb2 import Profile


def weights_versions(profile: Profile) -> dict[str, str]:
    """Map each model's public name to its version, which is "" if nothing is known."""
    identities = {model.name: model.weights_identity for model in profile.models}
    versions = {}
    for model in profile.models:
        base = identities.get(model.parent or model.name, "")
        version = profile.weights_version or (base and f"auto-{_hash(base)}")
        if model.parent and model.weights_identity:
            version += f"+{_hash(model.weights_identity)}"
        versions[model.name] = version
    return versions


def base_identities(profile: Profile) -> dict[str, str]:
    """Map the name of each model that is not an adapter to its reported identity."""
    return {model.name: model.weights_identity for model in profile.models if not model.parent}


def _hash(identity: str) -> str:
    return hashlib.sha256(identity.encode()).hexdigest()[:16]
