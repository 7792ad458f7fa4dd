"""Relayed routes, whose requests and replies are forwarded without translation."""

import asyncio
import re
from collections.abc import Callable
from functools import partial
from urllib.parse import quote

import msgspec

from data_plane.apis.audio import AUDIO_PATHS
from data_plane.apis.catalog import APIS, RELAY_PATHS
from data_plane.apis.embeddings import Embeddings
from data_plane.apis.multipart import read_form
from data_plane.apis.relay import API_HEADERS, REPLY_HEADERS
from data_plane.apis.responses.api import CANCEL_PATH, STORED_PATH
from data_plane.apis.translation.relayed import has_final_event
from data_plane.codec.jsontext import JSON, dump, split_object
from data_plane.contract.failure import Failure
from data_plane.contract.response_ids import engine_id_of
from data_plane.contract.steering import RANK_HEADER
from data_plane.runtime.large import off_loop_if_large
from data_plane.sdk.attempt import Attempt
from data_plane.sidecar.handoff.fields import drop_hand_off_fields
from data_plane.sidecar.http.errors import HttpError
from data_plane.sidecar.http.response import Response
from data_plane.sidecar.parts.discovery import UNNAMED_MODEL
from data_plane.sidecar.stream.meter import is_opening, note_usage
from data_plane.sidecar.stream.output_limit import RELAYED_LIMIT_FIELDS, lower_relayed_limit
from data_plane.sidecar.stream.reader import truncated_stream
from data_plane.sidecar.stream.response_ids import RESPONSES_PATH, ResponseIds, rewrite_request_ids
from data_plane.sidecar.stream.shared_cache import json_without_cache_hits
from data_plane.sidecar.upstream.client import Upstream
from data_plane.sidecar.upstream.events import DONE, EventSplitter, data_of
from data_plane.sidecar.upstream.replies import malformed_reply
from data_plane.sidecar.upstream.request import (
    NATIVE_PATH,
    NATIVE_RANK_FIELD,
    header_value,
    headers_of,
)
from tokenplane.v1.error_pb2 import REASON_UNSUPPORTED
from tokenplane.v1.output_pb2 import Output

RELAYED = (*RELAY_PATHS, Embeddings.path, STORED_PATH, CANCEL_PATH)
_METHODS = {STORED_PATH: ("GET", "DELETE"), CANCEL_PATH: ("POST",)}
# How long an engine may keep a stream open after its final event.
_CLOSING_SECONDS = 1.0
_EVENT_STREAM = "text/event-stream"
_BINARY = "application/octet-stream"
# Other content types are replaced, so that no browser renders a reply as a page of our origin.
_SAFE_CONTENT_TYPE = re.compile(r"audio/[\w.+-]+|text/(plain|vtt|srt)|application/x-subrip")
# The final event of a complete stream, in each of the relayed APIs.
_LAST_EVENT = re.compile(
    rb'(event: ?|"type": ?")(response\.(completed|incomplete|failed)|message_stop|error'
    rb"|(transcript\.text|speech\.audio)\.done)\b"
    rb'|data: ?(\[DONE\]|\{"error")'
)


async def relay(upstream: Upstream, attempt: Attempt, holds: Callable[[str, str], None]) -> None:
    """`holds` is called with the id and owner of each response that the engine may have stored."""
    limit = None
    while True:
        try:
            return await _relay(upstream, attempt, holds, limit)
        except Failure as failure:
            if (limit := lower_relayed_limit(attempt, limit, failure)) is None:
                raise


async def _relay(
    upstream: Upstream, attempt: Attempt, holds: Callable[[str, str], None], limit: int | None
) -> None:
    """`limit`, if set, replaces the request's output limit."""
    relayed = attempt.request.relay
    if relayed.path not in RELAYED:
        raise Failure(REASON_UNSUPPORTED, f"the sidecar does not relay {relayed.path[:100]!r}")
    if relayed.path in _METHODS:
        await _call_stored_response(upstream, attempt, ResponseIds(attempt, holds))
        return
    headers = headers_of(attempt) | {
        name: header_value(value) for name, value in relayed.headers.items() if name in API_HEADERS
    }

    body = relayed.body  # Each access to this protobuf field copies it.
    if relayed.content_type:
        headers["Content-Type"] = _form_type(attempt)
        body = await off_loop_if_large(len(body), _rewritten_form, body, attempt)
    else:
        rank = headers.get(RANK_HEADER)
        body = await off_loop_if_large(len(body), _rewritten, body, attempt, rank, limit)
    async with upstream.request("POST", relayed.path, body, headers, attempt.count_retry) as reply:
        if relayed.path == Embeddings.path and reply.content_type == _BINARY:
            await _pass_bytes(upstream, attempt, reply, _BINARY)
        elif relayed.path.startswith(AUDIO_PATHS) and reply.content_type not in (
            JSON,
            _EVENT_STREAM,
        ):
            is_safe = _SAFE_CONTENT_TYPE.fullmatch(reply.content_type)
            content_type = reply.header("content-type") if is_safe else None
            await _pass_bytes(upstream, attempt, reply, content_type or _BINARY)
        elif relayed.path == RESPONSES_PATH:
            ids = ResponseIds(attempt, holds)
            amend = ids.make_public if ids.are_signed else None
            await pass_reply(upstream, attempt, reply, ids.note_created, amend)
        else:
            await pass_reply(upstream, attempt, reply)


async def _call_stored_response(upstream: Upstream, attempt: Attempt, ids: ResponseIds) -> None:
    """Get, delete or cancel a stored response. The control plane has checked its owner."""
    relayed = attempt.request.relay
    if relayed.method not in _METHODS[relayed.path] or not relayed.state_key:
        raise Failure(REASON_UNSUPPORTED, "the sidecar does not relay this call")
    path = relayed.path.format(id=quote(engine_id_of(relayed.state_key), safe=""))
    body = b"{}" if relayed.method == "POST" else None
    async with upstream.request(relayed.method, path, body, headers_of(attempt)) as reply:
        data = await upstream.read(reply) or b"{}"
    await off_loop_if_large(len(data), _require_json, data)
    ids.note_fetched(data)
    if attempt.ending.cache_hits_hidden:
        data = await off_loop_if_large(len(data), json_without_cache_hits, data)
    attempt.output(Output(raw=await off_loop_if_large(len(data), ids.make_public, data)))


async def pass_reply(
    upstream: Upstream,
    attempt: Attempt,
    reply: Response,
    note: Callable[[bytes], bool] = bool,
    amend: Callable[[bytes], bytes] | None = None,
) -> None:
    """Forward a JSON reply or an event stream.

    `note` is called with each event's data until it returns True. `amend` rewrites that data.
    """
    if attempt.ending.cache_hits_hidden:
        amend = partial(_hiding_cache_hits, amend)
    if reply.content_type == _EVENT_STREAM:
        attempt.accept(reply.status, _EVENT_STREAM)
        await _relay_events(upstream, attempt, reply, note, amend)
        return
    data = await upstream.read(reply)
    upstream.progress.note()
    await off_loop_if_large(len(data), _require_json, data)
    note(data)
    await off_loop_if_large(len(data), note_usage, data, attempt.ending.usage)
    if amend:
        data = await off_loop_if_large(len(data), amend, data)
    attempt.accept(reply.status, JSON)
    attempt.output(Output(raw=data))


def _hiding_cache_hits(amend: Callable[[bytes], bytes] | None, data: bytes) -> bytes:
    return json_without_cache_hits(amend(data) if amend else data)


async def _pass_bytes(
    upstream: Upstream, attempt: Attempt, reply: Response, content_type: str
) -> None:
    data = await upstream.read(reply)
    upstream.progress.note()
    headers = {name: value for name in REPLY_HEADERS if (value := reply.header(name)) is not None}
    attempt.accept(reply.status, content_type)
    attempt.output(Output(raw=data, http_headers=headers))


async def _relay_events(
    upstream: Upstream,
    attempt: Attempt,
    reply: Response,
    note: Callable[[bytes], bool],
    amend: Callable[[bytes], bytes] | None,
) -> None:
    splitter = EventSplitter(upstream.settings.max_reply_bytes)
    noted, opening, last = False, True, b""

    def send(events: list[bytes]) -> None:
        nonlocal noted, opening, last
        opening = opening and all(map(is_opening, events))
        for position, event in enumerate(events):
            if data := data_of(event):
                # SGLang's /generate has counts in every event, so read the last one at [DONE].
                if b'"usage"' in data or data == DONE:
                    note_usage(data_of(last) if data == DONE else data, attempt.ending.usage)
                noted, last = noted or note(data), event
                if amend and (amended := amend(data)) != data:
                    events[position] = _with_data(event, amended)
        attempt.output(Output(raw=b"\n\n".join([*events, b""]), opening=opening))

    try:
        async with asyncio.timeout(None) as closing:
            while data := await reply.read_some():
                upstream.progress.note()
                if events := splitter.feed(data):
                    send(events)
                    if closing.when() is None and any(map(has_final_event, events)):
                        closing.reschedule(asyncio.get_running_loop().time() + _CLOSING_SECONDS)
                    await attempt.unpaused()
    except (TimeoutError, HttpError):
        if closing.when() is None:
            raise
        return  # The answer is complete, and the facade holds back its final event until we return.
    if (rest := bytes(splitter.rest).strip()).endswith((b"}", b"]")):
        send([rest])
    if not _LAST_EVENT.search(last):
        raise truncated_stream()


def _with_data(event: bytes, data: bytes) -> bytes:
    """Replace an event's data, and keep its other fields, such as its name."""
    others = [line for line in event.splitlines() if not line.startswith(b"data:")]
    return b"\n".join([*others, *(b"data: " + line for line in data.splitlines())])


def _require_json(data: bytes) -> None:
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        raise malformed_reply(data) from None


def _rewritten(body: bytes, attempt: Attempt, rank: str | None, limit: int | None) -> bytes:
    """The client's body, with only the fields that the router controls replaced."""
    path, local_model = attempt.request.relay.path, attempt.model
    try:
        fields = split_object(body)
        changed = drop_hand_off_fields(fields) | rewrite_request_ids(fields, attempt)
        model = msgspec.json.decode(fields.get("model", b"null"))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as problem:
        raise Failure.invalid(f"the body is not a JSON object: {problem}") from None
    # The engines' native routes need no model.
    named = model is not None or path.startswith("/v1/")
    if named and local_model not in (model, UNNAMED_MODEL):
        fields["model"], changed = msgspec.Raw(dump(local_model)), True
    if salt := attempt.request.relay.cache_salt:
        changed |= fields.get("cache_salt") != (written := msgspec.Raw(dump(salt)))
        fields["cache_salt"] = written
    client_set_rank = NATIVE_RANK_FIELD in fields and not attempt.request.HasField("rank")
    if path == NATIVE_PATH and rank is not None and not client_set_rank:
        fields[NATIVE_RANK_FIELD], changed = msgspec.Raw(rank), True
    if limit is not None:
        fields[RELAYED_LIMIT_FIELDS[path]], changed = msgspec.Raw(dump(limit)), True
    return dump(fields) if changed else body


def _form_type(attempt: Attempt) -> str:
    """The request's content type. Only form routes accept one, since forms bypass JSON checks."""
    relayed = attempt.request.relay
    if not APIS[relayed.path].is_form({b"content-type": relayed.content_type.encode()}):
        raise Failure.invalid(f"{relayed.path} does not accept this content-type")
    return header_value(relayed.content_type)


def _rewritten_form(body: bytes, attempt: Attempt) -> bytes:
    form = read_form(body, attempt.request.relay.content_type)
    is_unchanged = attempt.model in (form.text("model"), UNNAMED_MODEL)
    return body if is_unchanged else form.with_text("model", attempt.model)
