"""The routers that Tokenplane is measured against, each installed apart from it.

They keep their defaults, metrics on, with three kinds of exception: every port is on loopback,
no admission limit throttles the load, and nothing is logged per request.
"""

import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import aiohttp

from benchmarks.processes import BUILD, HOST, BenchmarkError, Process, Processes, free_port

RUST_ROUTERS = ("smg", "vllm-router")
PEERS = (*RUST_ROUTERS, "nginx", "httpx")
PINS = {
    "smg": ("smg==1.13.0",),
    "vllm-router": ("vllm-router==0.1.17",),
    "httpx": (
        "fastapi==0.168.4",
        "httptools==0.9.0",
        "httpx==0.29.0",
        "uvicorn==0.58.0",
        "uvloop==0.24.0",
    ),
}

NGINX_CONFIG = """
daemon off;
master_process off;
pid nginx.pid;
events {{ worker_connections 8192; }}
http {{
    access_log off;
    client_body_temp_path body;
    fastcgi_temp_path fastcgi;
    proxy_temp_path proxy;
    scgi_temp_path scgi;
    uwsgi_temp_path uwsgi;
    client_max_body_size 64m;
    client_body_buffer_size 128k;
    keepalive_requests 1000000;
    upstream engines {{ {servers} keepalive 1024; keepalive_requests 1000000; }}
    server {{
        listen {host}:{port} backlog=4096;
        location / {{
            proxy_pass http://engines;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
        }}
    }}
}}
"""


def install(name: str, pins: Sequence[str]) -> Path:
    """Put packages in an environment of their own, unless they are there. Give its bin/."""
    folder = (BUILD / "peers" / name).resolve()
    # An environment's scripts name its folder, so one that has moved is installed again.
    stamp, wanted = folder / "pins.txt", "\n".join((str(folder), *pins))
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {' '.join(pins)}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([folder / "bin" / "pip", "install", "--quiet", *pins], check=True)
        stamp.write_text(wanted)
    return folder / "bin"


async def start_peer(
    processes: Processes, name: str, port: int, engines: Sequence[str], core: int | None = None
) -> Process:
    """Start one of PEERS on `port`, in front of engines (http://HOST:PORT) that already listen.

    The Rust routers ask each engine for /health and /v1/models, and are ready when this returns.
    """
    if name == "nginx":
        command = _nginx(processes.folder, port, engines)
    elif name == "httpx":
        relay = Path(__file__).with_name("httpx_relay.py")
        command = [install(name, PINS[name]) / "python", "-P", relay, port, *engines]
    else:
        command = _rust_router(name, port, engines)
    process = processes.start(name, *command, core=core)
    await process.listens(port)
    if name == "smg":  # SMG listens first, and adds its engines one by one afterwards.
        await process.until(lambda: _smg_has(port, len(engines)))
    return process


def _rust_router(name: str, port: int, engines: Sequence[str]) -> list[object]:
    own: dict[str, list[object]] = {
        "smg": [
            "launch",
            *("--max-concurrent-requests", 0),
            "--disable-tokenizer-autoload",  # Only its gRPC mode uses one.
        ],
        # This router always has a token bucket, by default refilled at 32,768 requests a second.
        "vllm-router": [],
    }
    return [
        *("env", "RUST_LOG=warn"),  # vllm-router stays at INFO whatever --log-level says.
        install(name, PINS[name]) / name,
        *own[name],
        *("--policy", "cache_aware"),
        *("--host", HOST, "--port", port),
        *("--prometheus-host", HOST, "--prometheus-port", free_port()),
        *("--worker-startup-check-interval", 1),
        *("--worker-urls", *engines),
    ]


async def _smg_has(port: int, engines: int) -> bool:
    async with aiohttp.request("GET", f"http://{HOST}:{port}/readiness") as reply:
        return reply.ok and (await reply.json())["healthy_workers"] == engines


def _nginx(folder: Path, port: int, engines: Sequence[str]) -> list[object]:
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if program is None:
        raise BenchmarkError("nginx is not installed: install it, or leave it out with --routers")
    servers = " ".join(f"server {url.removeprefix('http://')};" for url in engines)
    config = folder / f"nginx-{port}.conf"
    config.write_text(NGINX_CONFIG.format(servers=servers, host=HOST, port=port))
    return [program, "-p", folder, "-e", "stderr", "-c", config]
