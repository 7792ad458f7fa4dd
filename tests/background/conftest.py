from tests.control_plane.conftest import interface, start

__all__ = ["interface", "start"]
