"""The request log: one line per request, and a periodic load summary while there is traffic.

A `logging` record costs more CPU than routing a request, so request lines are formatted from a
template and written in batches. They have the same format as the process's other log lines.
"""

import json
import logging
import re
import time

from control_plane.jobs.observer import Observer
from control_plane.jobs.records import JobRecord
from control_plane.jobs.wording import safe_message
from control_plane.observe.metrics import refusal_label
from control_plane.plane import ControlPlane
from data_plane.contract.failure import Failure
from data_plane.runtime.log_stream import LogStream
from tokenplane.v1.error_pb2 import Reason

log = logging.getLogger("tokenplane.requests")

_BATCH_SECONDS = 0.1
_REPORT_SECONDS = 10
_MAX_VALUE_LENGTH, _MAX_ATTEMPTS_LENGTH = 256, 1024
_FIELDS = (
    "id",
    "caller",
    "model",
    "engine",
    "outcome",
    "prompt_tokens",
    "cached_tokens",
    "output_tokens",
    "tries",
    "queue_ms",
    "first_token_ms",
    "total_ms",
    "error",
    "kv_wait_ms",
    "team",
    "failed_attempts",
    "relay_cause",
)
_is_one_word = re.compile(rf"[A-Za-z0-9_./:@+-]{{1,{_MAX_VALUE_LENGTH}}}").fullmatch


class RequestLog(Observer):
    def __init__(self, plane: ControlPlane, stream: LogStream, *, as_json: bool) -> None:
        self._plane = plane
        self._stream = stream
        self._template = _json_template() if as_json else _text_template()
        self._quote = _quoted if as_json else _word
        self._absent = "null" if as_json else "-"
        self._lines: list[str] = []
        self._second, self._second_text = 0, ""
        self._reported_requests = 0
        self._report_timer = plane.clock.call_later(_REPORT_SECONDS, self._report)

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        if not log.isEnabledFor(logging.INFO):
            return
        quote, absent, usage, arrived_at = self._quote, self._absent, job.usage, job.arrived_at
        launched_at, first_token_at = job.launched_at, job.first_token_at
        self._add(
            quote(job.request.request_id),
            quote(job.caller.name),
            quote(job.model) if job.model else absent,
            quote(job.engine_name) if job.engine_name else absent,
            failure.label if failure else "ok",
            absent if usage is None else usage.prompt_tokens,
            absent if usage is None else usage.cached_tokens,
            job.past_deltas if usage is None else usage.completion_tokens,
            job.tries,
            absent if launched_at is None else round((launched_at - arrived_at) * 1000),
            absent if first_token_at is None else round((first_token_at - arrived_at) * 1000),
            round((self._plane.clock.now() - arrived_at) * 1000),
            quote(why) if failure and (why := _message_of(failure, job)) else absent,
            round(kv_wait * 1000) if (kv_wait := job.waits.seconds.get("kv_memory")) else absent,
            quote(job.caller.team),
            (self._failed_attempts(job) if failure or job.tries > 1 else "") or absent,
            quote(cause) if (cause := job.request.relay_cause) else absent,
        )

    def refused(self, reason: Reason.ValueType) -> None:
        if log.isEnabledFor(logging.INFO):
            self._add(
                *(refusal_label(reason) if key == "outcome" else self._absent for key in _FIELDS)
            )

    def _failed_attempts(self, job: JobRecord) -> str:
        failed = [each for each in job.past_attempts if each.outcome not in ("ok", "cancelled")]
        words = "; ".join(f"{x.engine}: {x.outcome}{x.error and f' ({x.error})'}" for x in failed)
        return words and _quoted(words, _MAX_ATTEMPTS_LENGTH)

    def close(self) -> None:
        self._report_timer.cancel()
        self._write()

    def _add(self, *values: object) -> None:
        second, millisecond = divmod(time.time_ns() // 1_000_000, 1000)
        if second != self._second:
            self._second = second
            self._second_text = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))
        if not self._lines:
            self._plane.clock.call_later(_BATCH_SECONDS, self._write)
        self._lines.append(self._template % (self._second_text, millisecond, *values))

    def _write(self) -> None:
        lines, self._lines = self._lines, []
        self._stream.write("".join(lines))

    def _report(self) -> None:
        plane = self._plane
        self._report_timer = plane.clock.call_later(_REPORT_SECONDS, self._report)
        ended = plane.totals.requests - self._reported_requests
        self._reported_requests = plane.totals.requests
        if plane.jobs or ended:
            waiting = len(plane.waiting())
            counts = {"running": len(plane.jobs) - waiting, "waiting": waiting, "ended": ended}
            log.info("load", extra={"fields": counts})
        for pool, shortage in plane.scheduler.kv_shortages().items():
            fields = {"model": pool.name, "waiting": shortage.requests}
            fields["more_engines_needed"] = shortage.engines
            log.warning("requests wait for KV memory", extra={"fields": fields})


def _message_of(failure: Failure, job: JobRecord) -> str:
    return (
        failure.message if log.isEnabledFor(logging.DEBUG) else safe_message(failure, job.request)
    )


def _quoted(text: str, max_length: int = _MAX_VALUE_LENGTH) -> str:
    """Quote as an ASCII JSON string, so a value cannot forge a line or emit terminal escapes."""
    return json.encoder.encode_basestring_ascii(text[:max_length])


def _word(text: str) -> str:
    return text if _is_one_word(text) else _quoted(text)


def _text_template() -> str:
    return "%s.%03dZ INFO request " + " ".join(f"{key}=%s" for key in _FIELDS) + "\n"


def _json_template() -> str:
    head = f'"time": "%s.%03dZ", "level": "info", "logger": "{log.name}", "message": "request"'
    fields = (f'"{key}": "%s"' if key == "outcome" else f'"{key}": %s' for key in _FIELDS)
    return "{" + ", ".join((head, *fields)) + "}\n"
