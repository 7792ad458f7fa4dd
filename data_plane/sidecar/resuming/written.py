"""An answer as its model wrote it, before the engine's parsers took it apart.

Token ids give it exactly. Without them, it is put together from the parts that the client has and
the model's markup. Parsers differ in the blanks that they leave at the ends of a part, so the
markup's blanks are used only where the part has none.
"""

from typing import NamedTuple

from data_plane.contract.calls import read_calls
from data_plane.sidecar.dialects.openai import Dialect
from data_plane.sidecar.request import UpstreamRequest
from data_plane.sidecar.resuming.markup import Markup, markup_of
from data_plane.sidecar.splice import cannot_resume
from tokenplane.v1.request_pb2 import Progress


class Written(NamedTuple):
    #: All of it, with the markers.
    raw: str
    ids: list[int]
    #: Whether those are the ids that the model chose.
    is_exact: bool
    #: The reasoning, and all that follows its closing marker.
    reasoning: str
    rest: str
    markup: Markup = Markup()
    #: A blank that the client has after all this, and that the engine is left to write again.
    blank: str = ""

    @property
    def is_in_reasoning(self) -> bool:
        return bool(self.reasoning) and not self.rest


async def written_of(
    dialect: Dialect, model: str, request: UpstreamRequest, progress: Progress
) -> Written:
    """Raises Failure if it cannot be known."""
    calls, ids = read_calls(progress.tool_calls_json), list(progress.token_ids)
    reasoning, text = progress.reasoning, progress.text
    exact = (await dialect.detokenize(model, ids) or "") if ids else ""
    needs_markup = reasoning or calls or exact != text
    markup = await markup_of(dialect, request.body, calls) if needs_markup else Markup()
    if request.hides_reasoning:
        if not exact:
            raise cannot_resume("with include_reasoning off, only token ids show the reasoning")
        before, found, _ = exact.partition(markup.closing.strip() or "\0")
        reasoning = before.removeprefix(markup.opening.strip()) if found else ""
    ends_alike = not calls and reasoning in exact and exact.endswith(text or reasoning)
    if exact and (ends_alike or progress.finish_reason):
        return Written(exact, ids, True, reasoning, text or progress.tool_calls_json, markup)

    if request.hides_reasoning and not markup.closing:
        raise cannot_resume("with include_reasoning off, it is not known where the reasoning ends")
    if (reasoning and not markup.closing) or (calls and not markup.calls):
        raise cannot_resume("the chat template does not show how the model writes this answer")
    rest = text
    if calls:  # Blanks between the calls may have been added to the text.
        rest = text.rstrip() + markup.calls if text.strip() else markup.calls.lstrip()
    raw = rest
    if reasoning:
        if dialect.continues_last_message(request.body) and _ends_with_assistant(request):
            raise cannot_resume("it is not known how the reasoning follows the client's own words")
        raw = _after(markup.opening, reasoning)
        closing = markup.closing.lstrip() if raw[-1].isspace() else markup.closing
        if reasoning[0].isspace() and not calls:  # This parser leaves all blanks where they are.
            closing = closing.strip()
        raw += _after(closing, rest) if rest else ""
    written = Written(raw, await dialect.tokenize(model, raw), False, reasoning, rest, markup)
    return written if progress.finish_reason else await _healed(dialect, model, written)


async def _healed(dialect: Dialect, model: str, written: Written) -> Written:
    """Some tokenizers make one token of two blanks at a text's end, but never before a word.

    The model has not seen that token in such a place, so it gets only the first blank.
    """
    raw, _, _, reasoning, rest, markup, _ = written
    if len(rest or reasoning) < 2 or not raw[-2:].isspace():
        return written
    shorter = await dialect.tokenize(model, raw[:-1])
    before_a_word = await dialect.tokenize(model, f"{raw}x")
    if before_a_word[:-1] == written.ids or before_a_word[:-2] != shorter:
        return written
    parts = (reasoning, rest[:-1]) if rest else (reasoning[:-1], "")
    return Written(raw[:-1], shorter, False, *parts, markup, raw[-1])


async def reasoning_tokens(dialect: Dialect, model: str, written: Written) -> int:
    """Its reasoning's tokens, as the engine counts them."""
    opening, closing = written.markup.opening.strip(), written.markup.closing.strip()
    if not (written.reasoning and dialect.reasoning_count_places):
        return 0
    if written.is_in_reasoning:
        uncounted = "" if dialect.counts_reasoning_markers else opening
        return len(written.ids) - len(await dialect.tokenize(model, uncounted) if uncounted else ())
    inside, found = written.reasoning, ""
    if closing:
        inside, found, _ = written.raw.removeprefix(opening).partition(closing)
    counted = opening + inside + found if dialect.counts_reasoning_markers else inside
    return len(await dialect.tokenize(model, counted))


def _after(markup: str, part: str) -> str:
    return (markup.rstrip() if part[0].isspace() else markup) + part


def _ends_with_assistant(request: UpstreamRequest) -> bool:
    return bool(request.body["messages"][-1].get("role") == "assistant")
