from tests.app.conftest import http_engine, router

__all__ = ["http_engine", "router"]
