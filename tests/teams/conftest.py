from tests.app.conftest import http_engine, router
from tests.control_plane.conftest import start
from tests.facade.conftest import start_site

__all__ = ["http_engine", "router", "start", "start_site"]
