"""Binds the facade's listening sockets, which worker processes inherit from their parent."""

import socket

from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings
from data_plane.facade.settings import FacadeSettings
from data_plane.facade.sockets import bind
from data_plane.wire.channels import join_address
from tokenplane.config.configuration import Configuration


def bind_http(config: Configuration, access: Access) -> dict[str, socket.socket]:
    settings = config.get(FacadeSettings)
    access.require(settings.host, "api_key", "admin_secret")
    return bind(settings)


def http_url(config: Configuration, sockets: dict[str, socket.socket]) -> str:
    scheme = "https" if config.get(AccessSettings).tls_cert else "http"
    port = sockets["port"].getsockname()[1]
    return f"{scheme}://{join_address(config.get(FacadeSettings).host, port)}"
