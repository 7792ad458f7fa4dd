"""`tokenplane dashboard`: a link that opens the dashboard without typing the admin secret."""

from urllib.parse import quote

from msgspec import json

from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from data_plane.wire.channels import join_address, split_address
from tokenplane.cli.admin import Admin, print_json
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import DashboardSettings, OutputSettings
from tokenplane.v1.admin_pb2 import GetConfigRequest


async def dashboard(config: Configuration, admin: Admin) -> None:
    """Print the link. Launching a browser would show the secret in the list of processes."""
    base = config.get(DashboardSettings).router_url or await _url_of(admin)
    # Browsers do not send a fragment, so the secret reaches no access log.
    fragment = admin.secret and f"#admin-secret={quote(admin.secret, safe='')}"
    link = f"{base.rstrip('/')}/dashboard{fragment}"
    if config.get(OutputSettings).json:
        print_json({"url": link})
    else:
        print(printable(link))


async def _url_of(admin: Admin) -> str:
    settings = (await admin.call(admin.stub.GetConfig, GetConfigRequest())).settings
    host, port, cert = (json.decode(settings.get(x, "null")) for x in ("host", "port", "tls_cert"))
    if not port:
        raise UsageError("the router chose its own HTTP port; run `tokenplane dashboard URL`")
    if host in ("0.0.0.0", "::"):
        host = "localhost" if admin.address.startswith("unix:") else split_address(admin.address)[0]
    return f"{'https' if cert else 'http'}://{join_address(host, port)}"
