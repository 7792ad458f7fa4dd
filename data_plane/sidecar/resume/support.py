"""Decides which interrupted chats an engine can continue, from its chat template and parsers.

No engine reports its model's markup, so the sidecar has the chat template render a tool call and
looks for a known signature in it. A chat is continued only in a markup that is recognised and
tested on this kind of engine. Any other chat is regenerated with the seed of its first attempt.
"""

from data_plane.codec.jsontext import Object
from data_plane.contract.calls import Function, ToolCall
from data_plane.contract.resume_capability import REGENERATE_ONLY
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.markups import FAMILIES, HARMONY, PLAIN, PROBE_TOOL, Markup, Support
from data_plane.sidecar.resume.framing import (
    QUESTION,
    REASONING,
    TEXT,
    conversation,
    framing_of,
    render,
)
from data_plane.sidecar.upstream.request import UpstreamRequest, has_format, has_media, is_forced
from data_plane.sidecar.upstream.splice import cannot_resume
from tokenplane.v1.profile_pb2 import REACH_REASONING, REACH_TEXT

_CALL = ToolCall(function=Function(PROBE_TOOL, '{"key": 1}'))
_FUNCTION = {"name": PROBE_TOOL, "description": "", "parameters": {"type": "object"}}
_TOOLS = {"tools": [{"type": "function", "function": _FUNCTION}]}


async def support_of(dialect: Dialect, model: str) -> Support:
    """Probes a model once for each start of its engine. Raises Failure."""
    if model not in dialect.continuation.support:
        dialect.continuation.support[model] = await _probe(dialect, {"model": model})
    return dialect.continuation.support[model]


async def continuable_markup(dialect: Dialect, model: str, request: UpstreamRequest) -> Markup:
    """The markup in which to continue a request. Raises Failure if it must be regenerated."""
    body = request.body
    if request.kind != "chat" or dialect.continuation.capability < REACH_REASONING:
        return PLAIN  # No parser reads a completion, and FastDeploy's text is checked by its ids.
    if body.get("chat_template"):
        support = await _probe(dialect, {"model": model, "chat_template": body["chat_template"]})
    else:
        support = await support_of(dialect, model)
    if support.markup is None or (offers_tools(body) and not support.tools):
        raise cannot_resume(support.reason)
    return support.markup


def certain_capability(dialect: Dialect, model: str, request: UpstreamRequest) -> int:
    """The resume capability within which continuing this request is certain to work."""
    body, capability = request.body, dialect.continuation.capability
    if capability < REACH_REASONING or dialect.requests.fields.unsafe_in(body) or has_format(body):
        return REGENERATE_ONLY
    if request.kind != "chat":
        return capability
    support = dialect.continuation.support.get(model)
    if support is None or support.markup is None or body.get("chat_template"):
        return REGENERATE_ONLY
    has_untested_tools = offers_tools(body) and not support.tools
    has_rare_field = any(map(body.get, ("logprobs", "ignore_eos", "truncate_prompt_tokens")))
    may_have_media = not request.is_text_only and has_media(body)
    if has_untested_tools or has_rare_field or is_forced(body) or may_have_media:
        return REGENERATE_ONLY
    # A template can look plain and still hide its model's reasoning markers.
    return REACH_TEXT if support.markup == PLAIN else capability


def offers_tools(body: Object) -> bool:
    return bool(body.get("tools") or body.get("functions"))


async def _probe(dialect: Dialect, body: Object) -> Support:
    with_call = await render(dialect.tokenizer, body | _TOOLS, conversation([_CALL]))
    with_call = with_call or await render(dialect.tokenizer, body, [QUESTION])
    found = next((x for x in FAMILIES if all(part in with_call for part in x.signature)), None)
    if found is None:
        markup, reason = None, "the chat template's markup is not recognised"
    elif found not in dialect.continuation.tested_markups:
        markup, reason = None, f"the {found.name} markup is not tested on this engine"
    else:
        markup, reason = found, f"the chat template has the {found.name} markup"
    if markup is None and REASONING not in with_call and await _writes_bare_text(dialect, body):
        markup, reason = PLAIN, f"answers are plain text; for tool calls, {reason}"
    if markup is None:
        return Support(None, reason)
    if parser := dialect.continuation.untested_reasoning_parser(markup):
        return Support(None, f"the reasoning parser {parser} is not tested with {markup.name}")
    if parser := dialect.continuation.untested_tool_parser(markup):
        return Support(markup, f"the tool parser {parser} is not tested with {markup.name}")
    if not markup.call or markup is HARMONY:
        return Support(markup, reason, tools=bool(markup.call))
    framing = await framing_of(dialect.tokenizer, markup, body | _TOOLS, [_CALL])
    return Support(markup, reason, tools=True, between_calls=bool(framing.calls))


async def _writes_bare_text(dialect: Dialect, body: Object) -> bool:
    """Whether the template puts an earlier answer directly after the generation prompt."""
    if not (prompt := await render(dialect.tokenizer, body, [QUESTION])):
        return dialect.continuation.is_unparsed
    answer = {"role": "assistant", "content": TEXT}
    before, found, _ = (
        await render(dialect.tokenizer, body, [QUESTION, answer, QUESTION])
    ).partition(TEXT)
    return bool(found) and before.rstrip() == prompt.rstrip()
