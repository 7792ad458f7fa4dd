"""`tokenplane connect`: print or write a coding agent's configuration for a router.

The command calls only `/v1/models`, so a developer needs no more access than the agent itself does.
"""

import http.client
import json
import os
import shlex
import shutil
import sys
import tempfile
import urllib.error
import urllib.request
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

import msgspec
import tomlkit
from yarl import URL

from data_plane.contract.failure import StartupError
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.cli.agent_configs import AGENTS, KEY_VARIABLE, Settings, Target
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import ConnectSettings, ModelSettings, OutputSettings

_TIMEOUT_SECONDS = 30
_MAX_LIST_BYTES = 16 << 20


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[_Model]


def connect(config: Configuration) -> None:
    options = config.get(ConnectSettings)
    target = _target(options, config.get(ModelSettings).model)
    agent = AGENTS[options.agent]
    settings = agent.settings(target)
    if options.write:
        note = _write(agent.path.expanduser(), settings)
    elif config.get(OutputSettings).json:
        print(_merged("", ".json", settings), end="")
        return
    elif options.agent == "claude-code":
        print(_exports(settings["env"], target.needs_key))
        if not sys.stdout.isatty():  # A shell is reading the lines already.
            return
        note = f"Run this in your shell, or use --write to put it into {agent.path}."
    else:
        print(_merged("", agent.path.suffix, settings), end="")
        note = f"Put this into {agent.path}, or use --write to have it merged."
    if target.needs_key:
        note += f" The agent reads your API key from {KEY_VARIABLE}."
    sys.stdout.flush()
    print(printable(note), file=sys.stderr)


def _target(options: ConnectSettings, name: str) -> Target:
    url = router_url(options.url)
    models = {model.id: model for model in _list_models(url, options.client_key)}
    if not models:
        raise StartupError(
            f"{url} lists no model, since no engine is ready; see `tokenplane status`"
        )
    listed = ", ".join(list(models)[:20])
    if not name and len(models) > 1:
        raise UsageError(f"choose a model with --model; {url} has: {listed}")
    if (model := models.get(name or next(iter(models)))) is None:
        raise UsageError(f"{url} has no model {name!r}; it has: {listed}")
    if not (context := options.context_tokens or model.max_model_len):
        raise UsageError(
            f"the engines of {model.id!r} do not report their context size, which the agent needs "
            "in order to compact in time; give it with --context-tokens"
        )
    return Target(url, model.id, context, needs_key=bool(options.client_key))


def router_url(given: str) -> str:
    """Accept the address as it is written for any client: with or without a scheme and `/v1`."""
    try:
        url = URL(given if "://" in given else f"http://{given}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.user or url.query or url.fragment:
        raise UsageError("URL must be the router's HTTP address, as in http://127.0.0.1:8000")
    return str(url).rstrip("/").removesuffix("/v1")


def _list_models(url: str, key: str) -> list[_Model]:
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{KEY_VARIABLE} must be printable ASCII")
    request = urllib.request.Request(f"{url}/v1/models")
    if key:
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as reply:
            return msgspec.json.decode(reply.read(_MAX_LIST_BYTES), type=_ModelList).data
    except urllib.error.HTTPError as refused:
        if refused.code == 401:
            raise UsageError(f"{url} needs a valid API key; set {KEY_VARIABLE} to it") from None
        raise StartupError(f"GET {url}/v1/models failed with {refused}") from None
    except (OSError, http.client.HTTPException, msgspec.DecodeError) as problem:
        raise StartupError(
            f"cannot list the models of {url}: {getattr(problem, 'reason', problem)}; "
            "give the router's HTTP address as the second argument"
        ) from None


def _exports(variables: dict[str, str], needs_key: bool) -> str:
    words = {name: shlex.quote(value) for name, value in variables.items()}
    if needs_key:
        words["ANTHROPIC_AUTH_TOKEN"] = f'"${KEY_VARIABLE}"'
    return "\n".join(f"export {name}={word}" for name, word in words.items())


def _write(path: Path, settings: Settings) -> str:
    """Merge the settings into the file atomically, keep a backup, and describe what was done."""
    # Resolve the path, so that a symlink into a dotfiles repository stays a symlink.
    suffix, path = path.suffix, path.resolve()
    backup = path.with_name(f"{path.name}.before-tokenplane")
    try:
        existed = path.exists()
        text = _merged(path.read_text("utf-8") if existed else "", suffix, settings)
        path.parent.mkdir(parents=True, exist_ok=True)
        if existed and not backup.exists():
            shutil.copy2(path, backup)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_text(text, "utf-8")
            if existed:
                shutil.copymode(path, draft)
            os.replace(draft, path)
    except (OSError, ValueError) as problem:
        raise StartupError(
            f"cannot update {path}: {problem}; run this without --write and edit the file by hand"
        ) from None
    return f"Updated {path}. The original is in {backup.name}." if existed else f"Wrote {path}."


def _merged(text: str, suffix: str, settings: Settings) -> str:
    """Apply the settings to a TOML or JSON document. TOML keeps its comments and layout."""
    is_toml = suffix == ".toml"
    document = tomlkit.parse(text) if is_toml else json.loads(text.strip() or "{}")
    _apply(document, settings)
    return tomlkit.dumps(document) if is_toml else json.dumps(document, indent=2) + "\n"


def _apply(table: Any, settings: Settings) -> None:
    if not isinstance(table, MutableMapping):
        raise ValueError(f"it has no table where {next(iter(settings))!r} belongs")
    for key, value in settings.items():
        if value is None:
            table.pop(key, None)
        elif not isinstance(value, dict):
            table[key] = value
        elif key in table:
            _apply(table[key], value)
        else:
            _apply(added := dict[str, Any](), value)
            table[key] = added
