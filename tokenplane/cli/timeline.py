"""`tokenplane request`: one request's timeline, or a list of recent slow and failed requests."""

from collections.abc import Iterator

from google.protobuf.duration_pb2 import Duration

from data_plane.contract.wording import counted, seconds_text
from data_plane.runtime.options import UsageError
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import cell, local_time, new_console, table
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, RequestSettings
from tokenplane.v1.history_pb2 import (
    TIMELINE_FILTER_FAILED,
    TIMELINE_FILTER_SLOWEST,
    GetRequestRequest,
    ListTimelinesRequest,
    RequestStory,
)


async def request(config: Configuration, admin: Admin) -> None:
    settings, as_json = config.get(RequestSettings), config.get(OutputSettings).json
    if sum(map(bool, (settings.request_id, settings.failed, settings.slowest))) > 1:
        raise UsageError("give only one of a request id, --failed and --slowest")
    if not settings.request_id:
        await _list(settings, admin, as_json)
        return
    query = GetRequestRequest(request_id=settings.request_id)
    reply = await admin.call(admin.stub.GetRequest, query)
    if as_json:
        print_json(reply)
    else:
        print(
            "\n\n".join("\n".join(map(printable, _lines(timeline))) for timeline in reply.stories)
        )


async def _list(settings: RequestSettings, admin: Admin, as_json: bool) -> None:
    query = ListTimelinesRequest()
    if settings.failed or settings.slowest:
        query.filter = TIMELINE_FILTER_FAILED if settings.failed else TIMELINE_FILTER_SLOWEST
    reply = await admin.call(admin.stub.ListTimelines, query)
    if as_json:
        print_json(reply)
    elif reply.timelines:
        headings = ("REQUEST", "RECEIVED", "TEAM", "MODEL", "TTFT", "DURATION", "OUTCOME")
        rows = ([*map(cell, _row(timeline))] for timeline in reply.timelines)
        new_console().print(table(headings, rows, numeric=("TTFT", "DURATION"), wrapped="MODEL"))
    else:
        print("No recent request matches.")


def _row(timeline: RequestStory) -> tuple[str, ...]:
    return (
        timeline.request_id,
        local_time(timeline.time),
        timeline.team,
        timeline.model or timeline.asked_model,
        _duration(timeline.first_token) if timeline.HasField("first_token") else "-",
        _duration(timeline.duration),
        timeline.outcome,
    )


def _lines(timeline: RequestStory) -> Iterator[str]:
    outcome = f"{timeline.outcome}: {timeline.error}" if timeline.error else timeline.outcome
    yield f"{timeline.request_id}: {outcome}"
    team = f" of team {timeline.team}" if timeline.team != timeline.caller else ""
    caller = f"{timeline.caller}{team}"
    yield f"  received  {local_time(timeline.time)} from {caller}, by {timeline.replica}"
    if timeline.session:
        yield f"  session   {timeline.session}"
    alias = (
        f", requested as {timeline.asked_model}"
        if timeline.asked_model not in ("", timeline.model)
        else ""
    )
    yield f"  model     {timeline.model or 'none'}{alias}"
    ttft = f", TTFT {_duration(timeline.first_token)}" if timeline.HasField("first_token") else ""
    yield f"  duration  {_duration(timeline.duration)}{ttft}"
    if timeline.HasField("usage"):
        usage = timeline.usage
        yield (
            f"  usage     {usage.prompt_tokens:,} prompt tokens ({usage.cached_tokens:,} cached), "
            f"{counted(usage.completion_tokens, 'output token')}"
        )
    steps = [(wait.start, wait.description) for wait in timeline.waits]
    steps += [(attempt.start, attempt.description) for attempt in timeline.attempts]
    for start, step in sorted(steps, key=lambda each: each[0].ToNanoseconds()):
        yield f"  +{_duration(start):<8} {step}"


def _duration(duration: Duration) -> str:
    return seconds_text(duration.ToNanoseconds() / 1e9)
