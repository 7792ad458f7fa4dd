"""The settings of secrets and TLS."""

from typing import Annotated

from msgspec import Meta, Struct

from data_plane.runtime.settings import SECRET


class AccessSettings(Struct, frozen=True):
    """Secrets and TLS."""

    api_key: Annotated[
        tuple[str, ...],
        Meta(
            description="a client key: SECRET, or name=NAME,key=SECRET with optional "
            ",priority=low|normal|high ,max_concurrency=N ,requests_per_minute=N",
            extra=SECRET,
        ),
    ] = ()
    engine_secret: Annotated[
        str,
        Meta(description="the secret that engines show to attach and to fetch KV", extra=SECRET),
    ] = ""
    admin_secret: Annotated[
        str, Meta(description="the secret for admin calls and metrics", extra=SECRET)
    ] = ""
    insecure: Annotated[bool, Meta(description="listen beyond loopback without secrets")] = False
    tls_cert: Annotated[
        str, Meta(description="PEM certificate: listen with TLS, and show it when dialling")
    ] = ""
    tls_key: Annotated[str, Meta(description="PEM private key of --tls-cert")] = ""
    tls_ca: Annotated[
        str, Meta(description="PEM authority: dial with TLS, and trust only its certificates")
    ] = ""
    tls_client_ca: Annotated[
        str, Meta(description="PEM authority: let in only callers with its certificates")
    ] = ""
    tls_server_name: Annotated[
        str, Meta(description="the name to expect in a peer's certificate, if not the one dialled")
    ] = ""
