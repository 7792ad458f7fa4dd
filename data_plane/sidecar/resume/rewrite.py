"""Rewrites a request so that it continues a choice that another engine began.

The new prompt is the original one followed by the answer so far. It is built from token ids if they
are known and sufficient, and otherwise from text. Either way it is checked against the first
engine's prompt, as far as the engines report it. The output limits are then reduced by the tokens
that the client has, and a `Splice` joins the two texts.

`support.py` decides whether the model's markup can be continued at all. `parsed.py` builds the
prompt for an answer with reasoning, tool calls or a format, and `harmony.py` for one of gpt-oss.
`audit.py` checks the output of the engine's parser during the continuation.
"""

from data_plane.codec.jsontext import Object
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.parts.continuation import Continuation
from data_plane.sidecar.parts.markups import HARMONY, Markup
from data_plane.sidecar.parts.requests import RequestFormat
from data_plane.sidecar.parts.tokenizer import Tokenizer
from data_plane.sidecar.resume.audit import Audit
from data_plane.sidecar.resume.by_text import append_text, prompt_ids, text_after
from data_plane.sidecar.resume.fields import check_fields
from data_plane.sidecar.resume.harmony import resume_harmony
from data_plane.sidecar.resume.hint import Hint, digest_of
from data_plane.sidecar.resume.parsed import has_open_reasoning, is_parsed, resume_parsed
from data_plane.sidecar.resume.support import continuable_markup, offers_tools
from data_plane.sidecar.upstream.request import UpstreamRequest, has_media
from data_plane.sidecar.upstream.splice import Splice, cannot_resume, text_place
from tokenplane.v1.request_pb2 import Progress

# Only the chat route supports these, so a chat that has them cannot continue as a completion.
_NEEDS_CHAT_KEYS = ("tools", "functions", "logprobs", "documents", "reasoning_effort")
_REPLACEMENT_CHARACTER = "\ufffd"


async def resume(
    dialect: Dialect, attempt: Attempt, request: UpstreamRequest, progress: Progress
) -> None:
    """Rewrite `request`. If nothing is left to generate, its splice has the finish reason."""
    hint, is_unfinished = Hint.parse(progress.resume_hint), not progress.finish_reason
    # Check finished choices too: an unsafe field may hide tokens that the usage must count.
    await check_fields(dialect.requests, hint.dialect, request)
    markup = await continuable_markup(dialect, attempt.model, request)
    if is_unfinished:
        _check_ids_suffice(dialect.continuation, attempt, request, progress)
    whole_prompt = await prompt_ids(dialect.tokenizer, attempt.model, request)
    prompt = whole_prompt[-_kept_tokens(dialect, attempt, request) :]
    if is_unfinished and prompt and hint.prompt not in (0, digest_of(prompt)):
        raise cannot_resume("this engine tokenizes the prompt differently from the first")

    kind, limit = request.kind, _limit_of(dialect.requests, request)
    splice, longer, parsed = await _extend_prompt(
        dialect, attempt, request, progress, markup, whole_prompt, prompt
    )
    lacks_end_token = splice.finish or (progress.finish_reason and not progress.token_ids)
    if parsed and lacks_end_token and progress.finish_reason != "length":
        splice.tokens += 1
    if progress.finish_reason == "length" and limit is not None:
        splice.tokens = limit
    splice.context_tokens = len(prompt) + splice.tokens

    context = dialect.discovery.context_limit(attempt.model)
    free_context = context - splice.context_tokens if context and prompt else None
    left = free_context if limit is None else limit - splice.tokens
    if not is_unfinished or splice.finish or (left is not None and left <= 0):
        splice.finish = progress.finish_reason or splice.finish or "length"
        return

    body = request.body
    if splice.exact and not parsed:
        dialect.continuation.prompt_with_ids(request, longer)
    if request.kind == "chat" and dialect.continuation.audits_parsers:
        splice.audit = Audit(dialect.tokenizer, markup, body)
    if limit is not None or splice.exact or request.kind != kind:
        keys = [key for key in dialect.requests.limit_keys if body.get(key) is not None]
        body |= dict.fromkeys(keys or ["max_tokens"], left)
    _shift_bounds(body, attempt, splice, context)


async def _extend_prompt(
    dialect: Dialect,
    attempt: Attempt,
    request: UpstreamRequest,
    progress: Progress,
    markup: Markup,
    whole_prompt: list[int],
    prompt: list[int],
) -> tuple[Splice, list[int], bool]:
    """Append the answer so far to the prompt, which is `whole_prompt` after truncation.

    Returns the splice, the new prompt's ids if known, and whether a parser reads the answer.
    """
    model, tokenizer, is_unfinished = attempt.model, dialect.tokenizer, not progress.finish_reason
    is_unchecked = (
        dialect.continuation.audits_parsers
        and offers_tools(request.body)
        and not progress.token_ids
    )
    if is_unchecked and has_open_reasoning(markup, progress.text):
        raise cannot_resume("the tool parser drops the end of the reasoning, and no ids show it")
    prefix, progress = await _without_parser_prefix(tokenizer, model, markup, prompt, progress)
    parsed = markup is HARMONY or bool(prefix) or offers_tools(request.body)
    parsed = parsed or await is_parsed(dialect, model, request, progress)
    splice = request.splice = await _splice_of(
        dialect, attempt, request, progress, bool(prompt) and is_unfinished and not parsed
    )
    splice.repeated_prefix, longer = prefix, []
    if markup is HARMONY:
        longer = await resume_harmony(dialect, model, request, progress, prompt, splice)
    elif parsed:
        longer = await resume_parsed(dialect, model, markup, request, progress, prompt, splice)
    elif splice.exact:
        longer = [*prompt, *progress.token_ids]
    elif is_unfinished and progress.text:
        if dialect.continuation.detokenizes_without_prompt:
            raise cannot_resume("the token ids cannot be shown to end where the text does")
        longer = await append_text(dialect, model, request, progress.text, whole_prompt)
        longer = longer[len(whole_prompt) - len(prompt) :]
    splice.prompt_digest = digest_of(longer)
    splice.tokens = (
        len(longer) - len(prompt) if longer else await _count(tokenizer, attempt, progress)
    )
    return splice, longer, parsed


def _shift_bounds(body: Object, attempt: Attempt, splice: Splice, context: int) -> None:
    """Adjust the minimum length and the truncation for the tokens that moved into the prompt."""
    sampling = attempt.sampling
    if sampling.min_tokens:
        body["min_tokens"] = max(sampling.min_tokens - splice.tokens, 0)
    if not splice.exact and sampling.truncate_prompt_tokens > 0:
        kept = sampling.truncate_prompt_tokens + splice.tokens
        body["truncate_prompt_tokens"] = min(kept, context or kept)


async def follow_on(
    tokenizer: Tokenizer, model: str, splice: Splice, choice: Object, ids: list[int]
) -> None:
    """Check that a chunk of the continuation correctly follows the client's text."""
    holder, key = text_place(choice)
    if splice.repeated_prefix and holder.get(key):
        holder[key], splice.repeated_prefix = holder[key].removeprefix(splice.repeated_prefix), ""
    if splice.audit is not None:
        await splice.audit.follow(choice, ids)
    if splice.follower is not None:
        await splice.follower.follow(choice, ids)
        return
    reasons = holder.get("reasoning_content") or holder.get("reasoning")
    if (reasons and splice.delivered) or (
        holder.get("tool_calls") and splice.unchecked is not None
    ):
        raise cannot_resume("the engine's parser does not take the rest for the answer's text")
    if splice.unchecked is None:
        return
    # The engine detokenizes without the prompt, so check its first text against all of the ids.
    splice.unchecked += ids
    if not (text := holder.get(key)):
        return
    rest = (
        await text_after(tokenizer, model, splice.unchecked, splice.delivered + splice.held) or ""
    )
    splice.unchecked = None
    if rest.startswith(f" {text}"):
        holder[key] = f" {text}"
    elif not rest.startswith(text):
        raise cannot_resume("the engine's text does not continue the client's")


async def _without_parser_prefix(
    tokenizer: Tokenizer, model: str, markup: Markup, prompt: list[int], progress: Progress
) -> tuple[str, Progress]:
    """Split off a <think> that the model did not write, because the prompt ends with it.

    MiniMax M2's `append_think` parsers put that marker before the text of every stream.
    """
    marker = markup.reasoning[0].strip()
    if not (marker and prompt and progress.text.startswith(marker)) or progress.reasoning:
        return "", progress
    if not (await tokenizer.detokenize(model, prompt[-4:]) or "").rstrip().endswith(marker):
        return "", progress
    own = Progress()
    own.CopyFrom(progress)
    own.text = progress.text.removeprefix(marker)
    return marker, own


def _check_ids_suffice(
    continuation: Continuation, attempt: Attempt, request: UpstreamRequest, progress: Progress
) -> None:
    if not progress.text:
        return
    if continuation.detokenizes_without_prompt and not (
        progress.token_ids and _runs_as_completion(request)
    ):
        raise cannot_resume("the engine continues only from token ids, without tools or images")
    if continuation.generates_hidden_eos and attempt.sampling.ignore_eos and not progress.token_ids:
        raise cannot_resume("with ignore_eos, the text does not show all of the answer's tokens")


def _kept_tokens(dialect: Dialect, attempt: Attempt, request: UpstreamRequest) -> int:
    """How many of the prompt's last tokens remain after truncation. 0 means all."""
    if dialect.requests.needs_truncation and request.kind == "chat":
        return 0  # Neither the engine nor the sidecar truncates a chat.
    kept = attempt.sampling.truncate_prompt_tokens
    return kept if kept >= 0 else dialect.discovery.context_limit(attempt.model)


async def _splice_of(
    dialect: Dialect,
    attempt: Attempt,
    request: UpstreamRequest,
    progress: Progress,
    may_use_ids: bool,
) -> Splice:
    """Create the splice. The ids may include text that was held back for a stop string."""
    held, stops = None, attempt.sampling.stop
    # Ids without any text may be a parser's markup, such as the start of reasoning.
    if may_use_ids and progress.text and progress.token_ids:
        ahead = await text_after(
            dialect.tokenizer, attempt.model, list(progress.token_ids), progress.text
        )
        if ahead is not None and _runs_as_completion(request):
            ends_at_character = not (progress.text + ahead).endswith(_REPLACEMENT_CHARACTER)
            held = (
                ahead
                if ends_at_character and len(ahead) <= max(map(len, stops), default=0)
                else None
            )
    keep_stop = bool(
        request.body.get("include_stop_str_in_output") or request.body.get("no_stop_trim")
    )
    splice = Splice(progress.text, held or "", stops, keep_stop)
    splice.exact = held is not None
    if splice.exact and dialect.continuation.detokenizes_without_prompt:
        splice.unchecked = list(progress.token_ids)
    return splice


async def _count(tokenizer: Tokenizer, attempt: Attempt, progress: Progress) -> int:
    """The number of tokens that the client has, for when the new prompt's ids are unknown."""
    if progress.finish_reason and progress.token_ids:
        return len(progress.token_ids)
    if not progress.text:
        return 0
    return len(await tokenizer.tokenize(attempt.model, progress.text)) or progress.deltas


def _limit_of(requests: RequestFormat, request: UpstreamRequest) -> int | None:
    for key in requests.limit_keys:
        if type(limit := request.body.get(key)) is int:
            return limit if limit >= 0 else None  # In llama.cpp, -1 means unlimited.
    by_default = request.kind == "completion" and "max_tokens" not in request.body
    return requests.default_completion_tokens if by_default else None


def _runs_as_completion(request: UpstreamRequest) -> bool:
    """Whether token ids fully represent the request. They do not for images or tools."""
    body = request.body
    return request.kind != "chat" or not (has_media(body) or any(map(body.get, _NEEDS_CHAT_KEYS)))
