"""The policies, by the names that --policy takes."""

from control_plane.routing.policies.bucket import Bucket
from control_plane.routing.policies.cache_aware import CacheAware
from control_plane.routing.policies.least_tokens import LeastTokens
from control_plane.routing.policies.policy import Policy
from control_plane.routing.policies.power_of_two import PowerOfTwo
from control_plane.routing.policies.random import AtRandom
from control_plane.routing.policies.round_robin import RoundRobin
from control_plane.routing.policies.session import Session
from control_plane.routing.settings import PolicyName, RoutingSettings


def policy_for(settings: RoutingSettings) -> Policy:
    policies: dict[PolicyName, Policy] = {
        "bucket": Bucket(settings),
        "cache_aware": CacheAware(),
        "least_tokens": LeastTokens(),
        "power_of_two": PowerOfTwo(),
        "random": AtRandom(),
        "round_robin": RoundRobin(),
        "session": Session(),
    }
    return policies[settings.policy_in_force]
