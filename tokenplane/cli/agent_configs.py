"""The settings that point each coding agent at a router, and the file in which it keeps them."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

#: Agents read the API key from this variable, so the key is never printed or written to a file.
KEY_VARIABLE = "TOKENPLANE_CLIENT_KEY"
_PROVIDER = "tokenplane"
# The default of both Claude Code and OpenCode.
_MAX_OUTPUT_TOKENS = 32_000

#: A tree of settings. A value of None means that the setting must be absent.
Settings = dict[str, Any]


class Target(NamedTuple):
    """A model on a router. `url` has no `/v1`."""

    url: str
    model: str
    context_tokens: int
    needs_key: bool

    @property
    def output_tokens(self) -> int:
        """Agents reserve their output limit in the context, and compact when the rest is full."""
        return max(1, min(_MAX_OUTPUT_TOKENS, self.context_tokens // 8))


def _codex(target: Target) -> Settings:
    provider = {
        "name": "Tokenplane",
        "base_url": f"{target.url}/v1",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE if target.needs_key else None,
    }
    return {
        "model": target.model,
        "model_provider": _PROVIDER,
        "model_context_window": target.context_tokens,
        "model_providers": {_PROVIDER: provider},
    }


def _claude_code(target: Target) -> Settings:
    # Sub-agents and background tasks ask for a model by its tier.
    tiers = ("HAIKU", "SONNET", "OPUS", "FABLE")
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        # These two replace the user's credentials for Anthropic, which must not reach the router.
        "ANTHROPIC_API_KEY": "",
        "ANTHROPIC_AUTH_TOKEN": "" if target.needs_key else "none",
        "ANTHROPIC_MODEL": target.model,
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in tiers},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context_tokens),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.output_tokens),
    }
    helper = f"printenv {KEY_VARIABLE}" if target.needs_key else None
    return {"env": variables, "apiKeyHelper": helper}


def _opencode(target: Target) -> Settings:
    context, output = target.context_tokens, target.output_tokens
    model = {
        # Without an input limit, OpenCode leaves no margin for tool results and compacts too late.
        "limit": {"context": context, "input": context - output, "output": output},
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    key = f"{{env:{KEY_VARIABLE}}}" if target.needs_key else None
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "Tokenplane",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": key},
        "models": {target.model: model},
    }
    name = f"{_PROVIDER}/{target.model}"
    return {"model": name, "small_model": name, "provider": {_PROVIDER: provider}}


class Agent(NamedTuple):
    settings: Callable[[Target], Settings]
    #: The variable that moves the agent's configuration folder, and that folder's default.
    folder_variable: str
    default_folder: str
    file: str

    @property
    def path(self) -> Path:
        return Path(os.environ.get(self.folder_variable) or self.default_folder, self.file)


AGENTS = {
    "codex": Agent(_codex, "CODEX_HOME", "~/.codex", "config.toml"),
    "claude-code": Agent(_claude_code, "CLAUDE_CONFIG_DIR", "~/.claude", "settings.json"),
    "opencode": Agent(_opencode, "XDG_CONFIG_HOME", "~/.config", "opencode/opencode.json"),
}
