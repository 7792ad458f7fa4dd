"""Renders a model's Jinja chat template the way transformers does."""

import json
import time
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure, StartupError
from data_plane.embedded.config import read_json


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        config_file, own_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
        config = read_json(config_file, dict[str, Any]) if config_file.exists() else {}
        source = own_file.read_text("utf-8") if own_file.exists() else config.get("chat_template")
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        self._template = _compile(source) if source else None
        self._special_tokens = {
            key: token["content"] if isinstance(token, dict) else token
            for key, token in config.items()
            if key.endswith("_token") and token
        }

    def render(
        self, messages: list[Object], tools: list[Object], arguments: Object | None = None
    ) -> str:
        """Render the messages, followed by the generation prompt for the assistant's turn."""
        if self._template is None:
            raise Failure.invalid("this model has no chat template; use completions", "messages")
        try:
            own = {"messages": messages, "tools": tools or None, "add_generation_prompt": True}
            return self._template.render((arguments or {}) | self._special_tokens | own)
        except (
            ArithmeticError,
            LookupError,
            RecursionError,
            TemplateError,
            TypeError,
            ValueError,
        ) as problem:
            message = f"the model's chat template refuses these messages: {problem}"
            raise Failure.invalid(message, "messages") from None


def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}
    environment.filters["tojson"] = _to_json
    try:
        return environment.from_string(source)
    except TemplateError as problem:
        raise StartupError(f"cannot use the chat template: {problem}; repair it") from None


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, whose HTML escaping would change the prompt."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)
