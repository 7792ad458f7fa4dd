"""JWTs of an OpenID Connect provider on loopback, as API keys."""

import asyncio
import base64
import json
import time

import grpc
import jwt
import pytest

from data_plane.access.keys import bearer
from data_plane.access.oidc import provider as fetching
from data_plane.access.oidc import tokens
from data_plane.access.settings import AccessSettings, OidcSettings, SubjectSettings, TeamSettings
from data_plane.runtime.options import UsageError
from tests.config.test_settings import load
from tests.harness.waiting import PATIENCE, until
from tests.keys.provider import AUDIENCE, Provider, private_key, public_jwk
from tokenplane.v1.inference_pb2 import ListModelsRequest


@pytest.fixture
async def provider(monkeypatch):
    monkeypatch.setattr(fetching, "_TIMEOUT_SECONDS", PATIENCE)
    async with Provider() as started:
        yield started


def oidc(provider, team_claim="team"):
    return (OidcSettings(provider.issuer, (AUDIENCE,), team_claim),)


@pytest.fixture
async def site(sites, provider):
    return await sites.router(oidc=oidc(provider))


def unsigned(header, claims):
    parts = (base64.urlsafe_b64encode(json.dumps(x).encode()) for x in (header, claims))
    return ".".join(part.decode().rstrip("=") for part in parts) + "."


async def test_a_token_works_on_every_interface_with_one_fetch(sites, site, provider):
    token = provider.token()
    for each in site, await sites.facade(site), await sites.facade(site, api_key=("secret",)):
        assert await each.status(token) == await each.status(provider.token(sub="bob")) == 200
        assert (await each.chat("placeholder", **{"x-api-key": token})).status == 200
        assert await each.status(provider.token(aud="other")) == await each.status("") == 401
    assert (
        await site.fleet.inference.ListModels(ListModelsRequest(), metadata=bearer(token))
    ).models
    assert (await site.http("GET", "/api/v1/keys", token)).status == 401
    assert provider.fetches == 1


async def test_each_accepted_kind_of_key_verifies(sites, provider):
    algorithms = "RS256", "PS384", "EdDSA"
    provider.keys += [None, {"kty": "RSA"}, {"kty": "?"}, *(public_jwk(x, x) for x in algorithms)]
    site = await sites.router(oidc=oidc(provider))
    for algorithm in algorithms:
        assert await site.status(provider.token(algorithm, algorithm)) == 200
    assert (
        await site.status(jwt.encode(provider.claims(), private_key("first", "ES256"), "ES256"))
        == 200
    )


async def test_an_invalid_token_is_refused_with_the_cause(site, provider):
    now, valid = int(time.time()), provider.token()
    for token, cause in [
        (provider.token(exp=now - 1), "has expired"),
        (provider.token(exp=now - 1000), "has expired"),
        (provider.token(exp=None), "exp"),
        (provider.token(exp=float("inf")), "not accepted"),
        (provider.token(exp=[1]), "not accepted"),
        (provider.token(nbf=now + 1000), "not yet valid"),
        (provider.token(aud="other"), "Audience"),
        (provider.token(aud=None), "aud"),
        (provider.token(iss=provider.issuer[:-1]), "another issuer"),
        (provider.token(team="unknown"), "names none"),
        (provider.token(team=None), "names none"),
        (provider.token(team=[["search"], {"a": 1}]), "names none"),
        (provider.token(sub=None), "sub"),
        *((provider.token(sub=x), "ubject") for x in ("", "a\nb", "\ud800", "x" * 257, 7)),
        (provider.token(key=private_key("stranger")), "has signed it"),
        (unsigned({"alg": "none"}, provider.claims()), "algorithm"),
        (unsigned({"alg": ["ES256"]}, provider.claims()), "algorithm"),
        (jwt.encode(provider.claims(), "s" * 32, "HS256", {"kid": "first"}), "algorithm"),
        ("eyJ.a.b", "not accepted"),
    ]:
        reply = await site.chat(token)
        assert reply.status == 401 and cause in reply.body, (cause, reply.body)
    for token in valid, provider.token(nbf=now + 30, iat=now + 30, aud=["other", AUDIENCE]):
        assert await site.status(token) == 200


async def test_weak_keys_and_encryption_keys_verify_nothing(sites, provider):
    weak = private_key("weak", "RS256", 1024)
    provider.keys += [public_jwk("weak", "RS256", weak), public_jwk("enc", use="enc")]
    site = await sites.router(oidc=oidc(provider))
    with pytest.warns(jwt.InsecureKeyLengthWarning):
        assert await site.status(provider.token("weak", "RS256", weak)) == 401
    assert await site.status(provider.token("enc")) == 401


async def test_a_cached_token_expires(sites, site, provider, monkeypatch):
    token, facade = provider.token(), await sites.facade(site)
    assert await site.status(token) == await facade.status(token) == 200
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert await site.status(token) == (await facade.http("GET", "/load", token)).status == 401


async def test_a_list_of_groups_selects_the_first_team_of_the_config(sites, provider):
    site = await sites.router(oidc=oidc(provider, "realm.groups"))
    for claims, team in [
        ({"realm": {"groups": ["staff", "ads"]}}, "ads"),
        ({"realm": {"groups": ["ads", "search"]}}, "search"),
        ({"realm.groups": "ads"}, "ads"),
    ]:
        token = provider.token(**claims)
        assert await site.status(token) == 200
        assert site.fleet.access.client(token).team == team


async def test_a_subject_has_its_own_limits_apart_from_a_key_of_its_name(sites, provider):
    site = await sites.router(
        oidc=oidc(provider),
        team=(TeamSettings("search", per_key_tokens_per_day=1),),
        subject=(SubjectSettings("carol", tokens_per_day=0),),
        api_key=("name=alice,key=secret,team=search",),
    )
    assert [await site.status(provider.token()) for _ in range(2)] == [200, 429]
    assert await site.status("secret") == await site.status(provider.token(sub="bob")) == 200
    assert [await site.status(provider.token(sub="carol")) for _ in range(2)] == [200, 200]


async def test_a_claim_cannot_select_the_team_that_a_key_forms(site, provider):
    await site.issue("solo", team="")
    assert await site.status(provider.token(team="solo")) == 401


async def test_a_reload_applies_to_cached_tokens(site, provider):
    access, token = site.fleet.access, provider.token(sub="zoë:1")
    assert await site.status(token) == 200
    delegated = access.delegated(access.reference(token))
    assert access.client(delegated) == access.client(token)
    for settings in {"oidc": oidc(provider), "team": (TeamSettings("ads"),)}, {}:
        site.reload(**settings)
        assert await site.status(token) == await site.status(delegated) == 401
        site.reload(oidc=oidc(provider))
        assert await site.status(token) == 200


async def test_a_new_signing_key_works_at_once_and_a_withdrawn_one_stops(sites, site, provider):
    facade, old = await sites.facade(site), provider.token()
    assert await facade.status(old) == 200
    provider.keys = [public_jwk("second")]
    assert await facade.status(provider.token("second")) == 200
    assert await site.status(old) == 401
    await facade.until_status(old, 401, "/load")


async def test_a_withdrawn_key_stops_without_any_new_token(sites, provider, monkeypatch):
    monkeypatch.setattr(fetching, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(tokens, "_POLL_SECONDS", 0.05)
    site = await sites.router(oidc=oidc(provider))
    token = provider.token()
    assert await site.status(token) == 200
    provider.keys = [public_jwk("second")]
    await site.until_status(token, 401)


async def test_unknown_keys_cause_few_fetches(site, provider, monkeypatch):
    monkeypatch.setattr(fetching, "RETRY_SECONDS", 3600)
    for number in range(20):
        assert await site.status(provider.token(f"kid-{number}", key=private_key("x"))) == 401
    assert provider.fetches <= 4
    assert await site.status(provider.token()) == 200


async def test_the_cache_of_tokens_is_bounded(site, provider, monkeypatch):
    monkeypatch.setattr(tokens, "MAX_CACHED_TOKENS", 2)
    signed = [provider.token(sub=name) for name in "abcd"]
    for token in signed * 2:
        assert (await site.http("GET", "/v1/models", token)).status == 200
    assert len(site.fleet.access.directory.tokens._verified) == 2


async def test_a_hanging_provider_delays_only_tokens_that_need_it(site, provider):
    key, known = await site.issue("bob"), provider.token()
    assert await site.status(known) == 200
    provider.responsive.clear()
    waiting = asyncio.create_task(site.status(provider.token("second")))
    await until(lambda: provider.fetches == 2)
    assert await site.status(key) == await site.status(provider.token(sub="carol")) == 200
    provider.responsive.set()
    assert await waiting == 401


async def test_a_provider_that_is_down_keeps_known_signing_keys_valid(site, provider):
    assert await site.status(provider.token()) == 200
    provider.status = 500
    assert await site.status(provider.token("second")) == 401
    assert await site.status(provider.token(sub="bob")) == 200


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("issuer", "https://other.example", "names the issuer"),
        ("jwks_uri", "ftp://127.0.0.1:{1}/keys", "not an HTTPS URL"),
        ("jwks_uri", "{0}/moved", "302"),
        ("jwks_uri", "{0}/missing", "404"),
    ],
)
async def test_a_faulty_provider_is_reported_until_it_recovers(
    sites, provider, monkeypatch, field, value, cause
):
    monkeypatch.setattr(fetching, "RETRY_SECONDS", 0)
    correct = provider.discovery[field]
    provider.discovery[field] = value.format(provider.issuer, provider.port)
    site = await sites.router(oidc=oidc(provider))
    assert (await site.status(provider.token()), await site.status("")) == (503, 401)
    with pytest.raises(grpc.aio.AioRpcError, match="UNAVAILABLE"):
        await site.fleet.inference.ListModels(
            ListModelsRequest(), metadata=bearer(provider.token())
        )
    assert any(cause in problem for problem in await site.problems())
    provider.discovery[field] = correct
    await site.until_status(provider.token(), 200)
    assert not any("OIDC" in problem for problem in await site.problems())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('issuer = "https://login.example"', "needs audience"),
        ('issuer = "https://login.example"\naudience = ""', "must not be empty"),
        ('issuer = "http://login.example"\naudience = "a"', "https://"),
        ('issuer = "https://login.example"\naudience = "a"', r"needs a \[\[team\]\]"),
    ],
)
def test_unsafe_settings_are_refused(tmp_path, text, cause):
    (path := tmp_path / "tokenplane.toml").write_text(f"[oidc]\n{text}")
    with pytest.raises(UsageError, match=cause):
        load(f"serve --config {path}").get(AccessSettings)
