"""An OpenID Connect provider on loopback, which signs tokens with keys that a test can rotate."""

import asyncio
import functools
import time

import jwt
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.harness.processes import free_port

AUDIENCE = "tokenplane"


@functools.cache
def private_key(kid, algorithm="ES256", bits=2048):
    if algorithm == "ES256":
        return ec.generate_private_key(ec.SECP256R1())
    if algorithm == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    return rsa.generate_private_key(65537, bits)


def public_jwk(kid, algorithm="ES256", key=None, **fields):
    public = (key or private_key(kid, algorithm)).public_key()
    return jwt.get_algorithm_by_name(algorithm).to_jwk(public, as_dict=True) | {"kid": kid} | fields


class Provider:
    def __init__(self):
        self.port = free_port()
        self.issuer = f"http://127.0.0.1:{self.port}/realm"
        self.keys = [public_jwk("first")]
        self.discovery = {"issuer": self.issuer, "jwks_uri": f"{self.issuer}/keys"}
        self.fetches = 0
        self.status = 200
        self.responsive = asyncio.Event()
        self.responsive.set()

    async def __aenter__(self):
        app = web.Application()
        app.router.add_get("/realm/.well-known/openid-configuration", self._discovery)
        app.router.add_get("/realm/keys", self._keys)
        app.router.add_get("/realm/moved", self._moved)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()
        return self

    async def __aexit__(self, *_):
        self.responsive.set()
        await self._runner.cleanup()

    def claims(self, **changes):
        """Valid claims. A change to None removes the claim."""
        claims = {"iss": self.issuer, "aud": AUDIENCE, "sub": "alice", "team": "search"}
        claims |= {"exp": int(time.time()) + 3600} | changes
        return {name: value for name, value in claims.items() if value is not None}

    def token(self, kid="first", algorithm="ES256", key=None, **changes):
        key = key or private_key(kid, algorithm)
        return jwt.encode(self.claims(**changes), key, algorithm, headers={"kid": kid})

    async def _discovery(self, _):
        return web.json_response(self.discovery, status=self.status)

    async def _keys(self, _):
        self.fetches += 1
        await self.responsive.wait()
        return web.json_response({"keys": self.keys})

    async def _moved(self, _):
        raise web.HTTPFound(f"{self.issuer}/keys")
