"""Keys, the admin secret, TLS, and pages in the operator's browser."""

import ssl

import aiohttp
import openai
import pytest
import trustme

from data_plane.apis.catalog import APIS
from data_plane.contract.failure import StartupError
from tests.facade.engines import Obedient, Scripted
from tests.facade.wire import ASK, CHAT, post

SECRETS = {"api_key": ("name=team,key=client",), "admin_secret": "admin"}
CLIENT_ROUTES = [
    *(("POST", path) for path in APIS),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/org/model"),
]
ADMIN_ROUTES = [
    ("GET", "/metrics"),
    ("GET", "/config-info"),
    ("GET", "/clear_load_weight"),
    ("GET", "/update_model_weight"),
    ("POST", "/controller/reset_scheduler"),
    ("POST", "/controller/scheduler"),
    ("GET", "/api/v1/engines"),
]


async def statuses(site, routes, headers):
    return {(await site.call(*route, json={}, headers=headers))[0] for route in routes}


def shown(secret):
    return {"authorization": f"Bearer {secret}"}


async def test_client_routes_need_a_key_in_either_header(start_site):
    site = await start_site(**SECRETS)
    engine = await site.add(Scripted())
    for headers in {}, shown("wrong"), shown("admin"), shown("é"), {"x-api-key": "wrong"}:
        assert await statuses(site, CLIENT_ROUTES, headers) == {401}
    with pytest.raises(openai.AuthenticationError):
        await site.openai.chat.completions.create(**ASK)
    assert not engine.attempts
    for headers in shown("client"), {"x-api-key": "client"}:
        assert (await site.call("POST", CHAT, json=ASK, headers=headers))[0] == 200


async def test_a_stranger_is_refused_before_the_body_is_read(start_site):
    site = await start_site(**SECRETS)
    client = await site.connect(post(ASK)[:-5])
    assert b"www-authenticate: Bearer" in await client.read_until(b"invalid_api_key")


async def test_admin_routes_need_the_admin_secret(start_site):
    site = await start_site(**SECRETS)
    engine = await site.add(Obedient())
    for headers in {}, shown("client"):
        assert await statuses(site, ADMIN_ROUTES, headers) == {401}
    assert not engine.commands
    behind_a_name = shown("admin") | {"host": "router.example"}
    assert await statuses(site, ADMIN_ROUTES, behind_a_name) == {200}


async def test_probes_stay_open_and_counts_take_either_secret(start_site):
    site = await start_site(**SECRETS)
    await site.add(Scripted())
    probes = [("GET", path) for path in ("/health", "/ready", "/ping", "/healthcheck")]
    assert await statuses(site, probes, {}) == {200}
    counts = [("GET", path) for path in ("/load", "/registered_number", "/health_generate")]
    for headers, status in ({}, 401), (shown("client"), 200), (shown("admin"), 200):
        assert await statuses(site, counts, headers) == {status}


async def test_a_web_page_cannot_drive_the_admin_routes(start_site):
    site = await start_site(allow_register=("127.0.0.0/8",))
    engine = await site.add(Obedient())
    rebound = f"other.example:{site.port}"
    for headers in (
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"origin": "http://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"referer": "http://other.example/page"},
        {"host": rebound, "origin": f"http://{rebound}", "sec-fetch-site": "same-origin"},
        {"host": f"0.0.0.0:{site.port}"},
        {"host": "["},
    ):
        assert await statuses(site, [*ADMIN_ROUTES, ("POST", "/register")], headers) == {403}
    assert not engine.commands
    for headers in (
        {"sec-fetch-site": "same-origin", "origin": site.url},
        {"sec-fetch-site": "none", "host": f"localhost:{site.port}"},
        {"origin": site.url},
    ):
        assert await statuses(site, ADMIN_ROUTES, headers) == {200}


async def test_listening_beyond_loopback_without_secrets_is_refused(start_site):
    with pytest.raises(StartupError, match="--admin-secret, or give --insecure"):
        await start_site(host="0.0.0.0", api_key=("client",))


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls(start_site, tmp_path, mutual):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    files = {
        "tls_ca": authority.cert_pem,
        "tls_cert": certificate.cert_chain_pems[0],
        "tls_key": certificate.private_key_pem,
    } | ({"tls_client_ca": authority.cert_pem} if mutual else {})
    for name, pem in files.items():
        pem.write_to_path(tmp_path / name)
    site = await start_site(**{name: str(tmp_path / name) for name in files})
    await site.add(Scripted())

    def context():
        return ssl.create_default_context(cafile=tmp_path / "tls_ca")

    url = f"https://127.0.0.1:{site.port}{CHAT}"
    with pytest.raises(aiohttp.ClientError):
        await site.get("/health")
    trusted = context()
    if mutual:
        with pytest.raises(aiohttp.ClientError):
            await site.call("POST", url, json=ASK, ssl=context())
        certificate.configure_cert(trusted)
    _, text = await site.call("POST", url, json=ASK | {"stream": True}, ssl=trusted)
    assert text.endswith("data: [DONE]\n\n")
