"""`tokenplane up`: `serve` with its facade and local engines as supervised child processes."""

import json
import shlex
from collections.abc import Iterable, Mapping

from control_plane.settings import ControlSettings
from data_plane.embedded.settings import EmbeddedSettings
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from data_plane.sdk.settings import LinkSettings
from tokenplane.app.lifetime import Lifetime
from tokenplane.app.serve import Router
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import EngineSettings, ServeSettings, UpSettings


async def up(config: Configuration, lifetime: Lifetime) -> None:
    roles = _roles(config)
    async with Router(config, lifetime) as router:
        for name, role in roles.items():
            router.start_engine(name, role, _engine_settings(config, router, role, len(roles)))
        if await router.start(max(1, config.get(ServeSettings).workers)):
            _print_banner(config, router, roles)
        await lifetime.wait_for_stop()


def _roles(config: Configuration) -> dict[str, str]:
    """Map the name of each engine to start to its prefill/decode role."""
    counts = config.get(UpSettings)
    mixed = counts.engines
    if mixed is None:
        mixed = 0 if counts.prefill or counts.decode else 1
    if mixed and config.get(ControlSettings).splitwise:
        raise UsageError("--splitwise excludes mixed engines; use only --prefill and --decode")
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
        # Every run of `up` uses the same engine names, so a saved drain must not outlive this run.
        "state_dir": config.get(LinkSettings).state_dir or router.folder,
    }


def _print_banner(config: Configuration, router: Router, names: Iterable[str]) -> None:
    """Print the addresses, and a curl command that sends a first request."""
    access, attached = router.access.settings, router.plane.registry.engines
    profiles = (attached[name].profile for name in names if name in attached)
    model = next((each.name for profile in profiles for each in profile.models), "default")
    body = {"model": model, "messages": [{"role": "user", "content": "Hello!"}]}
    key = ' -H "Authorization: Bearer $API_KEY"' if router.access.requires_key else ""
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
