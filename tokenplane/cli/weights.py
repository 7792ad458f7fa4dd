"""Explains where different weights within one model limit failover."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from data_plane.contract.weights import weights_versions
from tokenplane.v1.admin_pb2 import EngineStatus

_MOST_NAMED = 3


def differing_weights(engines: Iterable[EngineStatus]) -> Iterator[str]:
    """Yield one message for each model whose engines cannot all continue each other's answers."""
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    descriptions, parents = {}, {}
    for profile in sorted((engine.profile for engine in engines), key=lambda each: each.name):
        versions = weights_versions(profile)
        for model in profile.models:
            declared = profile.weights_version and f"version {profile.weights_version}"
            reported = model.weights_identity or "unknown weights"
            key = model.name, versions[model.name]
            descriptions[key] = reported if model.parent else declared or reported
            groups[model.name][versions[model.name]].append(profile.name)
            parents[model.name] = model.parent
    for name, by_version in sorted(groups.items()):
        if len(by_version) < 2 or len(groups.get(parents[name], ())) > 1:
            continue  # An adapter differs wherever its base model does, which is reported.
        listed = [f"{descriptions[name, x]} on {_some(names)}" for x, names in by_version.items()]
        remedy = (
            "Load the adapter from the same source on each"
            if parents[name]
            else "If the weights are the same, give the engines the same --weights-version"
        )
        yield (
            f"{name} has limited failover, because an answer continues only on the same weights: "
            f"{_some(listed, '; ')}. {remedy}"
        )


def _some(items: list[str], separator: str = ", ") -> str:
    more = len(items) - _MOST_NAMED
    return separator.join(items[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
