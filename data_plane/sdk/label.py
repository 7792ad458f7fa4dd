"""A weights version set by a command, with the evidence that it still describes the engine."""

from typing import Self

import msgspec
from msgspec.structs import replace

from data_plane.contract.weights import base_identities
from tokenplane.v1.profile_pb2 import Profile


class Label(msgspec.Struct, frozen=True):
    version: str
    #: The engine's base models and their identities when the label was set. Empty if not known.
    identities: dict[str, str] = {}
    #: `Profile.instance`, if the weights were pushed into memory and so do not survive a restart.
    instance: str = ""

    @classmethod
    def of(cls, version: str, profile: Profile, *, pushed: bool) -> Self:
        return cls(version, base_identities(profile), profile.instance if pushed else "")

    def checked_against(self, profile: Profile) -> Self | None:
        """Return the label if it still applies to `profile`, or None if the weights have changed.

        Adding or removing one of several models keeps the label. A profile without models, from
        an engine that has not answered yet, is no evidence either way.
        """
        if self.instance and profile.instance not in ("", self.instance):
            return None
        current = base_identities(profile)
        if current and self.identities:
            shared = current.keys() & self.identities.keys()
            if not shared or any(current[name] != self.identities[name] for name in shared):
                return None
        return replace(self, identities=current or self.identities)
