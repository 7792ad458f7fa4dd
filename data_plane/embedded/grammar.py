"""Constrained decoding for response schemas and tool calls, using llguidance.

A Lark grammar describes all output after the reasoning, and llguidance computes the mask of allowed
tokens from it. llguidance limits the work that a schema may cause, and a request that exceeds those
limits is rejected.
"""

import functools
import json
import re

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from data_plane.codec.jsontext import Object
from data_plane.contract.failure import Failure
from data_plane.embedded.agent import AgentOptions
from data_plane.embedded.tools import CallFormat
from data_plane.embedded.vocabulary import Vocabulary

# Fix the JSON whitespace. When it is flexible, a small model generates whitespace forever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_OBJECT = {"type": "object"}
_MAX_ERROR_LENGTH = 300


class Guide:
    """The grammar matcher's state for one answer."""

    def __init__(self, matcher: LLMatcher, end_token: int, param: str) -> None:
        self._matcher, self._end_token, self._param = matcher, end_token, param

    def copy(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._end_token, self._param)

    def allowed(self, size: int, end_tokens: frozenset[int]) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        allowed = np.unpackbits(bits, count=size, bitorder="little").astype(np.bool_)
        allowed[list(end_tokens)] = allowed[self._end_token]
        return allowed

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def failure(self) -> Failure | None:
        return (
            _unenforceable(self._param, self._matcher.get_error())
            if self._matcher.is_error()
            else None
        )


class Grammars:
    """Compiles grammars for one model. Compiling is slow, so call `guide` in a thread."""

    def __init__(self, vocabulary: Vocabulary, format: CallFormat) -> None:
        self._vocabulary, self._format = vocabulary, format

    def guide(self, options: AgentOptions) -> Guide:
        """Compile the request's grammar. Raises Failure if it cannot be enforced."""
        param = "tools" if options.schema is None else "response_format"
        if not self._vocabulary.end_tokens:
            raise _unenforceable(param, "the model names no end token")
        matcher = LLMatcher(self._tokenizer, self._lark(options), log_level=0)
        guide = Guide(matcher, self._tokenizer.eos_token, param)
        if failure := guide.failure:
            raise failure
        return guide

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return LLTokenizer(TokenizerWrapper(_Tokens(self._vocabulary)))

    def _lark(self, options: AgentOptions) -> str:
        format, alternatives, rules = self._format, [], []
        whitespace = "WHITESPACE? " if self._vocabulary.reasoning_markers else ""
        if options.schema is not None and not options.must_call:
            alternatives.append(f"{whitespace}answer")
            rules.append(f"answer: {_json(options.schema)}")
        if options.callable:
            start = format.tag or format.opening
            names = " | ".join(f"tool{number}" for number in range(len(options.callable)))
            rest = f"{_literal(format.opening[len(start) :])} ({names}) {_literal(format.closing)}"
            rules += [f"call: {rest}", *(self._tool(*x) for x in enumerate(options.callable))]
            more = ""
            if options.may_call_several and format.separator is not None:
                more = f" ({_literal(format.separator + start)} call)*"
            if options.must_call or options.schema is not None:
                alternatives.append(f"{whitespace}{_literal(start)} call{more}")
            elif format.tag:
                alternatives += ["TEXT", f"before call{more}"]
                rules += ["TEXT: /(?s:.*)/", f"before[lazy]: TEXT {_literal(start)}"]
            else:
                alternatives += ["TEXT", f"OPENING call{more}"]
                rules.append(f"OPENING: /\\s*/ {_literal(start)}")
                rules.append(f"TEXT: /(?s:.*)/ & ~(/\\s*/ {_literal(start)} /(?s:.*)/)")
        return "\n".join([f"start: {' | '.join(alternatives)}", r"WHITESPACE: /\s{1,4}/", *rules])

    def _tool(self, number: int, function: Object) -> str:
        """Return a tool's rule. A non-strict tool with an unsupported schema accepts any object."""
        schema = (function.get("parameters") or {"additionalProperties": False}) | _OBJECT
        arguments = _json(schema)
        if problem := LLMatcher.validate_grammar(f"start: {arguments}"):
            if function.get("strict"):
                raise _unenforceable("tools", problem)
            arguments = _json(_OBJECT)
        return f"tool{number}: {_literal(function['name'] + self._format.middle)} {arguments}"


class _Tokens:
    """Adapts a `Vocabulary` to llguidance's tokenizer interface."""

    bos_token_id = None

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.eos_token_id = min(vocabulary.end_tokens)
        hidden = {*vocabulary.end_tokens, *vocabulary.reasoning_markers}
        ids = range(vocabulary.size)
        self.special_token_ids = [
            id for id in ids if id in hidden or not vocabulary.visible_bytes(id)
        ]
        self.tokens = [vocabulary.bytes_of(id) or b"<%d>" % id for id in ids]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # llguidance tries bytes first.
            raise TypeError("a text is needed")
        return self._vocabulary.encode(text)


def _json(schema: Object) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _JSON_STYLE | {'coerce_one_of': True}})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _unenforceable(param: str, problem: str) -> Failure:
    cause = re.sub(r"^at \d+\(\d+\): ", "", problem.partition("\n")[0])[:_MAX_ERROR_LENGTH]
    return Failure.invalid(f"{param} cannot be enforced: {cause}", param)
