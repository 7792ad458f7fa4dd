"""`tokenplane up`: what `serve` runs, with the facade and the engines as child processes."""

import asyncio
import json
import shlex
from collections.abc import Mapping

from control_plane.settings import ControlSettings
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from data_plane.sdk.settings import LinkSettings
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.serve import Router
from tokenplane.app.supervisor import Child
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import EngineSettings, ServeSettings, UpSettings


async def up(config: Configuration, lifetime: Lifetime) -> None:
    roles = _roles(config)
    async with Router(config, lifetime) as router:
        engines = [
            router.start_engine(name, role, _engine_settings(config, router, role, len(roles)))
            for name, role in roles.items()
        ]
        await router.open(max(1, config.get(ServeSettings).workers))
        await lifetime.unless_stopping(_announce(config, router, engines))
        await lifetime.stopping()


def _roles(config: Configuration) -> dict[str, str]:
    """The engines to start, by name."""
    counts = config.get(UpSettings)
    mixed = counts.engines
    if mixed is None:
        mixed = 0 if counts.prefill or counts.decode else 1
    if mixed and config.get(ControlSettings).splitwise:
        raise UsageError("--splitwise takes no mixed engine; use --prefill and --decode alone")
    kv_address = config.get(EmbeddedSettings).kv_address
    if counts.prefill > 1 and kv_address and not kv_address.endswith(":0"):
        raise UsageError("several prefill engines cannot share --kv-address; give it port 0")
    return {
        f"{'engine' if role == 'mixed' else role}-{number}": role
        for role, count in (
            ("mixed", mixed),
            ("prefill", counts.prefill),
            ("decode", counts.decode),
        )
        for number in range(count)
    }


def _engine_settings(
    config: Configuration, router: Router, role: str, engines: int
) -> Mapping[str, object]:
    embedded = config.get(EmbeddedSettings)
    return {
        "threads": embedded.thread_count(engines),
        "kv_address": embedded.kv_address if role == "prefill" else "",
        # Each `up` uses the same names, so a drain must not carry over to another one.
        "state_dir": config.get(LinkSettings).state_dir or router.folder,
    }


async def _announce(config: Configuration, router: Router, engines: list[Child]) -> None:
    """Wait until every engine has attached, and say how to ask the first question."""
    access = router.access.settings
    while True:
        models = {e.name: e.profile.models for e in router.plane.registry.engines.values()}
        for child in engines:
            if child.name in models:
                child.ready.set()
        if all(child.ready.is_set() for child in engines):
            break
        await asyncio.sleep(0.05)

    model = next((models[c.name][0].name for c in engines if models.get(c.name)), "default")
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}]}
    key = ' -H "Authorization: Bearer $API_KEY"' if access.api_key else ""
    unlock = (
        " (`tokenplane dashboard` prints a link that unlocks it)" if access.admin_secret else ""
    )
    note = (
        " (simulated engines: the text is made up)" if config.get(EngineSettings).simulated else ""
    )
    print(
        f"Tokenplane is ready at {router.url}{note}",
        f"  dashboard  {router.url}/dashboard{unlock}",
        f"  gRPC       {router.grpc_address}",
        f"  curl {router.url}/v1/chat/completions -H 'Content-Type: application/json'{key} "
        f"-d {printable(shlex.quote(json.dumps(body)))}",
        sep="\n",
        flush=True,
    )
