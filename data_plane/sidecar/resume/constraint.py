"""Holding the rest of an answer to the `response_format` of its beginning."""

import asyncio
from typing import Any

from data_plane.codec.jsontext import Object
from data_plane.sidecar.resume.grammar.gbnf import gbnf_of
from data_plane.sidecar.resume.grammar.matcher import Matcher
from data_plane.sidecar.resume.grammar.nodes import Budget, Unsupported
from data_plane.sidecar.resume.grammar.schema import Style, grammar_of
from data_plane.sidecar.upstream.splice import cannot_resume

# A step takes a few microseconds. Brackets and numbers take about ten steps for each character, and
# the text of a string hardly any. Beside the allowance for its characters, any text gets some more.
_SCHEMA_STEPS, _STEPS_PER_CHARACTER, _SPARE_STEPS, _MOST_STEPS = 30_000, 100, 60_000, 1_000_000
_STYLES = (Style(), Style(required_first=True), Style(open_objects=True), Style(True, True))


class Constraint:
    """Making one is work for a thread. Raises Failure."""

    def __init__(self, schema: Any, text: str) -> None:
        budget = Budget(min(_SPARE_STEPS + _STEPS_PER_CHARACTER * len(text), _MOST_STEPS))
        try:
            for style in _STYLES:
                self._matcher = Matcher(grammar_of(schema, style, Budget(_SCHEMA_STEPS)), budget)
                if self._matcher.feed(text.rstrip()) and self._matcher.must_end:
                    #: What the engine may still write, in GBNF. Empty if the JSON is whole.
                    self.grammar = ""
                    return
                if self._matcher.feed(text[len(text.rstrip()) :]):
                    self.grammar = gbnf_of(self._matcher)
                    return
        except Unsupported as problem:
            raise cannot_resume(f"response_format has no grammar here: {problem}") from None
        raise cannot_resume("the answer so far does not keep to response_format")

    def check(self, text: str, has_stopped: bool) -> None:
        """An engine may ignore a grammar, and would then finish the JSON in any way."""
        matcher = self._matcher
        # This runs on the event loop, so no more than the spare steps are ever saved up.
        matcher.budget.steps = min(matcher.budget.steps, _SPARE_STEPS)
        matcher.budget.steps += _STEPS_PER_CHARACTER * (len(text) + 1)
        try:
            if not matcher.feed(text) or (has_stopped and not matcher.may_end):
                raise cannot_resume("the engine does not keep to response_format")
        except Unsupported as problem:
            raise cannot_resume(f"response_format cannot be checked: {problem}") from None


async def take_constraint(body: Object, text: str) -> Constraint:
    """Take `response_format` out of the body of a request whose answer begins with `text`."""
    match body.pop("response_format"):
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"schema": schema}:
            pass
        case {"type": "json_object"}:
            schema = {"type": "object"}
        case _:
            raise cannot_resume("the engine's state for this kind of response_format is lost")
    return await asyncio.to_thread(Constraint, schema, text)
