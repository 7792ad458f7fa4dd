"""The name under which the sidecar imports `can_relax`."""

from data_plane.sdk.relaxing import can_relax as can_drop_limit

__all__ = ["can_drop_limit"]
