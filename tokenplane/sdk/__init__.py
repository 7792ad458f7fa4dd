"""Write an engine: subclass `Engine`, and pass it to `run`. The messages are in `tokenplane.v1`."""

from data_plane.contract.failure import Failure, StartupError
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.engine import Engine, Report
from data_plane.sdk.running import run, serve
from tokenplane.v1.output_pb2 import Choice, Output
from tokenplane.v1.profile_pb2 import Abilities, Load, Model, Profile

__all__ = [
    "Abilities",
    "Attempt",
    "Choice",
    "Engine",
    "Failure",
    "Load",
    "Model",
    "Output",
    "Profile",
    "Report",
    "StartupError",
    "run",
    "serve",
]
