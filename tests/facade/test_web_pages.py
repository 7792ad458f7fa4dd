"""A keyless router refuses web pages, and serves ordinary clients and reverse proxies."""

from tests.facade.engines import Scripted
from tests.facade.wire import ASK, CHAT

ROUTES = [
    ("POST", CHAT),
    ("GET", "/v1/models"),
    ("GET", "/api/v1/models"),
    ("GET", "/health_generate"),
]


async def statuses(site, headers, routes=ROUTES):
    return {(await site.call(*route, json=ASK, headers=headers))[0] for route in routes}


async def test_pages_of_other_sites_are_refused(site):
    engine = await site.add(Scripted())
    rebound = f"other.example:{site.port}"
    for headers in (
        {"origin": "https://other.example", "sec-fetch-site": "cross-site"},
        {"origin": "http://localhost:1", "sec-fetch-site": "same-site"},
        {"origin": "http://other.example"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"referer": "http://other.example/page"},
        {"host": rebound, "origin": f"http://{rebound}"},
        {"host": rebound, "origin": "null"},
        {"host": "other.example", "origin": "http://other.example", "x-forwarded-for": "10.0.0.1"},
        {"host": f"0.0.0.0:{site.port}", "origin": "http://other.example"},
    ):
        assert await statuses(site, headers) == {403}, headers
    # A rebound page can send a GET with no header that marks a browser.
    status, body = await site.get("/v1/models", headers={"host": rebound})
    assert status == 403 and "--allow-origin" in body["error"]["message"]
    assert not engine.attempts


async def test_clients_proxies_and_the_routers_own_pages_are_served(site):
    await site.add(Scripted())
    for headers in (
        {},
        {"sec-fetch-mode": "cors"},  # Node's fetch
        {"origin": site.url, "sec-fetch-site": "same-origin"},
        {"referer": f"{site.url}/docs"},
        {"sec-fetch-site": "none"},
        {"origin": "app://editor", "sec-fetch-site": "cross-site"},
        {"host": f"host.docker.internal:{site.port}"},
        {"host": f"0.0.0.0:{site.port}"},
        {"host": f"gpu-1:{site.port}"},
        {"host": "llm.example"},
        {"host": "llm.example:8443", "x-forwarded-for": "192.0.2.1"},
        {"host": "llm.example", "origin": "https://llm.example", "sec-fetch-site": "same-origin"},
    ):
        assert await statuses(site, headers) == {200}, headers
    alias = {"host": f"gpu-1.example:{site.port}"}
    assert await statuses(site, alias, [("POST", CHAT)]) == {200}
    link = {"sec-fetch-site": "cross-site"}
    assert await statuses(site, link, [("GET", "/dashboard"), ("GET", "/health")]) == {200}


async def test_allow_origin_admits_only_the_named_sites(start_site):
    site = await start_site(allow_origin=("https://App.example/", "http://llm.example"))
    await site.add(Scripted())
    for headers, status in (
        ({"origin": "https://app.example", "sec-fetch-site": "cross-site"}, 200),
        ({"origin": "http://llm.example", "host": "llm.example"}, 200),
        ({"origin": "https://app.example.other.example"}, 403),
    ):
        assert await statuses(site, headers) == {status}, headers


async def test_a_page_that_has_a_key_is_served(start_site):
    site = await start_site(api_key=("client",))
    await site.add(Scripted())
    assert await statuses(site, {"origin": "https://app.example", "x-api-key": "client"}) == {200}
