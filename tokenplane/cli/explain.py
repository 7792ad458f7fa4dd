"""`tokenplane explain`: where a request would go, with each engine's score or exclusion."""

import json
import sys
from pathlib import Path

from rich.text import Text

from data_plane.codec.requests import decode_request
from data_plane.contract.wording import counted
from data_plane.runtime.options import UsageError
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import cell, new_console, role_name, table
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import ExplainSettings, ModelSettings, OutputSettings
from tokenplane.v1.admin_pb2 import Candidate, ExplainRouteRequest, ExplainRouteResponse
from tokenplane.v1.request_pb2 import Request


async def explain(config: Configuration, admin: Admin) -> None:
    request = _request(config.get(ExplainSettings), config.get(ModelSettings).model)
    route = await admin.call(admin.stub.ExplainRoute, ExplainRouteRequest(request=request))
    if config.get(OutputSettings).json:
        print_json(route)
        return
    ranked = sorted(route.candidates, key=lambda one: (one.HasField("excluded"), one.score))
    headings = ("ENGINE", "ROLE", "CACHED", "SCORE", "NOTE")
    rows = [_row(candidate, route) for candidate in ranked]
    candidates = table(headings, rows, numeric=("CACHED", "SCORE"), wrapped="NOTE")
    new_console().print(cell(_decision(route)), "", candidates, sep="\n")


def _request(settings: ExplainSettings, model: str) -> Request:
    body = _read(settings.body) if settings.body else None
    if body is None:
        body = {"messages": [{"role": "user", "content": settings.prompt}]}
    if model:
        body["model"] = model
    raw = json.dumps(body).encode()
    if "messages" in body:
        request = decode_request("chat", raw)
    else:
        request = decode_request("embedding" if "input" in body else "completion", raw)
    request.session = settings.session
    return request


def _read(path: str) -> dict[str, object]:
    try:
        body = json.loads(sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes())
    except OSError as problem:
        raise UsageError(f"cannot read --body {path}: {problem.strerror}") from None
    except (ValueError, RecursionError) as problem:
        raise UsageError(f"--body {path} is not JSON: {problem}") from None
    if not isinstance(body, dict):
        raise UsageError(f"--body {path} must contain one JSON object")
    return body


def _decision(route: ExplainRouteResponse) -> str:
    subject = f"A prompt of about {counted(route.prompt_tokens, 'token')} for {route.model}"
    if route.refusal:
        return f"{subject} would be rejected: {route.refusal}."
    if route.waits_for_kv_memory:
        engines = counted(route.more_engines_needed, "more engine")
        return f"{subject} would wait for KV memory. {engines} would avoid the wait."
    if not route.engine:
        return f"{subject} would wait."
    prefill, engine = _chosen(route)
    first = f"{prefill} for prefill, then to " if prefill else ""
    return f"{subject} would go to {first}{engine}. Under {route.policy}, the lowest score wins."


def _chosen(route: ExplainRouteResponse) -> tuple[str, str]:
    return (
        _target(route.prefill_engine, route.prefill_rank, route.HasField("prefill_rank")),
        _target(route.engine, route.rank, route.HasField("rank")),
    )


def _target(engine: str, rank: int, has_ranks: bool) -> str:
    return f"{engine} rank {rank}" if has_ranks else engine


def _row(candidate: Candidate, route: ExplainRouteResponse) -> list[Text]:
    target = _target(candidate.engine, candidate.rank, candidate.HasField("rank"))
    chosen = target in _chosen(route)
    return [
        cell(target),
        cell(role_name(candidate.role)),
        cell(f"{candidate.cached_tokens:,}"),
        cell(f"{candidate.score:,.4g}" if candidate.HasField("score") else "-"),
        cell("chosen", "green") if chosen else cell(candidate.excluded, "yellow"),
    ]
