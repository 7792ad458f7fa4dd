"""The HTTP reference, from a running router's OpenAPI document and from the table of errors."""

import json
import os
import subprocess
import sys
import tempfile
import urllib.request
from collections import defaultdict
from typing import Any

from data_plane.apis.catalog import APIS
from data_plane.apis.errors import openai_error, status_of
from data_plane.contract.failure import Failure
from scripts.reference.grpc_page import enum_comments
from scripts.reference.markdown import table
from tokenplane.v1.error_pb2 import Reason


def generate() -> str:
    paths = json.loads(fetch("/openapi.json"))["paths"]
    headers = paths["/v1/chat/completions"]["post"]["parameters"]
    rows = [(f"`{header['name']}`", header["description"]) for header in headers]
    return (
        f"\n## Routes\n{_routes(paths)}"
        f"\n## Request headers\n\n{table(('Header', 'Meaning'), rows)}"
        f"\n## Error codes\n\n{_errors()}"
    )


def fetch(path: str) -> str:
    """Start a router with default settings on a free port, and GET one path from it."""
    serve = [sys.executable, "-m", "tokenplane", "serve", "--port", "0", "--grpc-port", "0"]
    env = {name: text for name, text in os.environ.items() if not name.startswith("TOKENPLANE_")}
    with (
        tempfile.TemporaryDirectory() as state,
        subprocess.Popen(
            [*serve, "--state-dir", state, "--log-level", "error"],
            stdout=subprocess.PIPE,
            text=True,
            env=env,
        ) as router,
    ):
        try:
            assert router.stdout is not None
            url = router.stdout.readline().split()[-1]
            with urllib.request.urlopen(url + path, timeout=60) as reply:
                return str(reply.read().decode())
        finally:
            router.kill()


def _routes(paths: dict[str, Any]) -> str:
    """One table for each tag. Routes with the same description share a row."""
    tags: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for path, operations in paths.items():
        if path.startswith("/api/v1/"):  # The gRPC page lists these beside their RPCs.
            continue
        for method, operation in operations.items():
            about = operation["description"]
            if path in APIS:  # FastAPI derives the other summaries from function names.
                about = f"{operation['summary']}. {about}"
            tags[operation["tags"][-1]][about].append(f"`{method.upper()} {path}`")
    return "".join(
        f"\n### {tag}\n\n"
        + table(("Route", "Description"), [(", ".join(x), about) for about, x in routes.items()])
        for tag, routes in tags.items()
    )


def _errors() -> str:
    rows = []
    for number, about in enum_comments("Reason").items():
        if number:
            failure = Failure(Reason.ValueType(number), "")
            rows.append((str(status_of(failure)), f"`{openai_error(failure)['code']}`", about))
    return table(("Status", "`code`", "Meaning"), sorted(rows))
