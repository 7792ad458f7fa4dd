"""A plain FastAPI and httpx relay, as the programs that Tokenplane replaces are built.

It runs in an environment of its own: python httpx_relay.py PORT ENGINE_URL...
"""

import itertools
import sys
from collections.abc import Sequence

import httpx  # type: ignore[import-not-found]
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask


def relay(engines: Sequence[str]) -> FastAPI:
    app = FastAPI()
    # httpx scans its idle connections for each request: keeping them all doubles its cost here.
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=20)
    client = httpx.AsyncClient(timeout=None, limits=limits, trust_env=False)
    turns = itertools.cycle(engines)

    @app.post("/v1/{route:path}")
    async def forward(route: str, request: Request) -> Response:
        body = await request.json()
        upstream = client.build_request("POST", f"{next(turns)}/v1/{route}", json=body)
        reply = await client.send(upstream, stream=bool(body.get("stream")))
        if not body.get("stream"):
            return Response(reply.content, reply.status_code, media_type="application/json")
        return StreamingResponse(
            reply.aiter_bytes(),
            reply.status_code,
            media_type="text/event-stream",
            background=BackgroundTask(reply.aclose),
        )

    return app


if __name__ == "__main__":
    uvicorn.run(relay(sys.argv[2:]), port=int(sys.argv[1]), log_level="warning")
