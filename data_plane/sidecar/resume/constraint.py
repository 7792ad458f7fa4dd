"""Constrains the continuation of a JSON answer to the request's `response_format`."""

from typing import Any

from data_plane.codec.jsontext import Object
from data_plane.runtime.large import lane, off_loop
from data_plane.sidecar.resume.grammar.gbnf import gbnf_of
from data_plane.sidecar.resume.grammar.matcher import Matcher
from data_plane.sidecar.resume.grammar.nodes import Budget, Unsupported
from data_plane.sidecar.resume.grammar.schema import Style, grammar_of
from data_plane.sidecar.upstream.splice import cannot_resume

# Work limits, in matcher steps of a few microseconds each. Brackets and numbers take about ten
# steps per character, and string contents almost none. Each text gets the spare steps on top of its
# allowance per character.
_SCHEMA_STEPS, _STEPS_PER_CHARACTER, _SPARE_STEPS, _MAX_STEPS = 60_000, 100, 60_000, 1_000_000
_STYLES = (Style(), Style(required_first=True), Style(open_objects=True), Style(True, True))


class Constraint:
    """The grammar that remains of a schema after `text`.

    The constructor is CPU-heavy, so call it in a thread. It raises Failure.
    """

    def __init__(self, schema: Any, text: str) -> None:
        # The grammar that is written may be as large as the one that was compiled.
        steps = 2 * _SCHEMA_STEPS + _SPARE_STEPS + _STEPS_PER_CHARACTER * len(text)
        budget = Budget(min(steps, _MAX_STEPS))
        try:
            for style in _STYLES:
                self._matcher = Matcher(grammar_of(schema, style, Budget(_SCHEMA_STEPS)), budget)
                if self._matcher.feed(text.rstrip()) and self._matcher.must_end:
                    #: What the engine may still generate, in GBNF. Empty if the JSON is complete.
                    self.grammar = ""
                    return
                if self._matcher.feed(text[len(text.rstrip()) :]):
                    self.grammar = gbnf_of(self._matcher)
                    return
        except Unsupported as problem:
            raise cannot_resume(
                f"response_format cannot be converted to a grammar: {problem}"
            ) from None
        raise cannot_resume("the answer so far does not conform to response_format")

    def check(self, text: str, has_stopped: bool) -> None:
        """Validate new output, since an engine may silently ignore the grammar."""
        matcher = self._matcher
        # This runs on the event loop, so unused budget must not accumulate.
        matcher.budget.steps = min(matcher.budget.steps, _SPARE_STEPS)
        matcher.budget.steps += _STEPS_PER_CHARACTER * (len(text) + 1)
        try:
            if not matcher.feed(text) or (has_stopped and not matcher.may_end):
                raise cannot_resume("the engine's output does not conform to response_format")
        except Unsupported as problem:
            raise cannot_resume(f"response_format cannot be checked: {problem}") from None


async def take_constraint(body: Object, text: str) -> Constraint:
    """Remove `response_format` from `body`, and return what remains of it after `text`."""
    match body.pop("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            pass
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case _:
            raise cannot_resume("the engine's state for this kind of response_format is lost")
    with lane("grammar"):
        return await off_loop(Constraint, schema, text)
