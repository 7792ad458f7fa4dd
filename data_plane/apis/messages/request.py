"""Translates a Messages request body into a chat request body."""

from typing import Literal, NamedTuple

from data_plane.access.encryption import Cipher
from data_plane.apis.messages.blocks import read_conversation
from data_plane.apis.translation.api import effort_of, limit_of, set_thinking, shared_fields
from data_plane.apis.translation.reading import Fields, without_none
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.jsontext import Object

#: How the client receives the reasoning: as text, only inside a signature, or not at all.
Display = Literal["summarized", "omitted", "none"]
# Engines have effort levels instead of budgets. A budget up to each size maps to that level.
_EFFORT_OF_BUDGET = ((4096, "low"), (16384, "medium"))
_EDITS_THAT_CLEAR_NOTHING = [
    [{"type": "clear_thinking_20251015", "keep": keep}] for keep in ("all", {"type": "all"})
]


class ParsedRequest(NamedTuple):
    chat: Object
    session: str | None
    ignored: list[str]
    call_ids: set[str]
    display: Display
    #: Whether a tool asks for its arguments to be streamed as they are generated.
    is_eager: bool
    cipher: Cipher


def read(value: Object, cipher: Cipher, checkpoint: Checkpoint) -> ParsedRequest:
    body = Fields(value)
    chat = shared_fields(body) | without_none(max_tokens=limit_of(body, "max_tokens"))
    _check_translatable(body)
    reader = read_conversation(body, cipher, checkpoint)
    tools = reader.tools
    messages = chat["messages"] = reader.conversation.close(allow_prefill=True)
    if isinstance(last := messages[-1], dict) and last["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    if stops := body.take("stop_sequences", list):
        if not all(type(stop) is str for stop in stops):
            raise body.type_error("stop_sequences", "a list of strings")
        chat["stop"] = stops
    chat |= tools.read_choice(body)
    display = _read_thinking(body.child("thinking"), chat)
    _read_output_config(body, chat, reader.effort)
    management, metadata = body.child("context_management"), body.child("metadata")
    management.choice_or_ignore("edits", [], *_EDITS_THAT_CLEAR_NOTHING)
    session = metadata.take("user_id", str)
    for fields in (management, metadata, body):
        fields.close()
    call_ids = reader.conversation.call_ids
    return ParsedRequest(chat, session, body.ignored, call_ids, display, tools.is_eager, cipher)


def _check_translatable(body: Fields) -> None:
    """Raise Untranslatable for server-side state, or output that a chat answer does not have."""
    body.choice("compaction", None)
    if thread := body.child("thread"):
        thread.discard(thread.choice("type", "create"))


def _read_thinking(thinking: Fields, chat: Object) -> Display:
    kind = thinking.choice_or_ignore("type", "enabled", "adaptive", "between_tools", "disabled")
    if kind is not None:  # Otherwise the model's own default applies.
        set_thinking(chat, kind != "disabled")
    if (budget := thinking.take("budget_tokens", int)) is not None and kind != "disabled":
        efforts = (effort for most, effort in _EFFORT_OF_BUDGET if budget <= most)
        chat["reasoning_effort"] = next(efforts, "high")
    # Engines write no summaries, updates or titles, so the reasoning itself stands in for them.
    display = thinking.choice_or_ignore("display", "summarized", "updates", "titles", "omitted")
    thinking.close()
    if kind == "disabled":
        return "none"
    return "omitted" if display == "omitted" else "summarized"


def _read_output_config(body: Fields, chat: Object, latest_effort: str | None) -> None:
    config = body.child("output_config")
    effort = effort_of(config)
    if chat.get("chat_template_kwargs", {}).get("enable_thinking") is not False:
        chat |= without_none(reasoning_effort=latest_effort or effort)
    if wanted := config.child("format") or body.child("output_format"):
        wanted.choice("type", "json_schema")
        described = {"name": "answer", "schema": wanted.require("schema", dict), "strict": True}
        chat["response_format"] = {"type": "json_schema", "json_schema": described}
        wanted.close()
    config.close()
