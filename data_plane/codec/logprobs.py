"""Converts log probabilities, which have different JSON shapes in chat and completions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from data_plane.codec.forms import Form
from data_plane.codec.jsontext import Object, dump
from tokenplane.v1.output_pb2 import Logprob

# JSON has no infinity. OpenAI writes this value instead.
_IMPOSSIBLE = -9999.0


def _number(each: Logprob) -> float:
    return _IMPOSSIBLE if each.logprob == -math.inf else each.logprob


def _read_token(value: Object) -> Logprob:
    exact = value["bytes"]
    return Logprob(
        token=value["token"],
        logprob=value["logprob"],
        token_bytes=None if exact is None else bytes(list(exact)),
        top=[_read_token(other) for other in value.get("top_logprobs", ())],
    )


def _write_token(each: Logprob) -> Object:
    exact = list(each.token_bytes) if each.HasField("token_bytes") else None
    return {"token": each.token, "logprob": _number(each), "bytes": exact}


def _read_chat(value: Object) -> list[Logprob]:
    return [_read_token(token) for token in value["content"]]


def _write_chat(logprobs: Sequence[Logprob]) -> Object:
    return {
        "content": [
            _write_token(each) | {"top_logprobs": [_write_token(other) for other in each.top]}
            for each in logprobs
        ]
    }


def _read_completion(value: Object) -> list[Logprob]:
    columns = (value[key] for key in ("text_offset", "token_logprobs", "tokens", "top_logprobs"))
    return [
        Logprob(
            token=token,
            logprob=logprob,
            text_offset=offset,
            top=[Logprob(token=other, logprob=number) for other, number in top.items()],
        )
        for offset, logprob, token, top in zip(*columns, strict=True)
    ]


def _write_completion(logprobs: Sequence[Logprob]) -> Object:
    return {
        "text_offset": [each.text_offset for each in logprobs],
        "token_logprobs": [_number(each) for each in logprobs],
        "tokens": [each.token for each in logprobs],
        "top_logprobs": [{other.token: _number(other) for other in each.top} for each in logprobs],
    }


def _where_exact(
    read: Callable[[Object], list[Logprob]], write: Callable[[Sequence[Logprob]], Object]
) -> Form:
    """Return a form that converts a value only if it round-trips.

    Engines vary these shapes a lot.
    """

    def checked(value: Any) -> list[Logprob] | None:
        try:
            logprobs = read(value)
        except (AttributeError, LookupError, OverflowError, TypeError, ValueError):
            return None
        return logprobs if logprobs and dump(write(logprobs)) == dump(value) else None

    return Form("an object", checked, write)


CHAT_LOGPROBS = _where_exact(_read_chat, _write_chat)
COMPLETION_LOGPROBS = _where_exact(_read_completion, _write_completion)
