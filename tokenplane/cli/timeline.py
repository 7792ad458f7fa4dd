"""`tokenplane request ID`: one request's timeline of waits and attempts."""

from collections.abc import Iterator

from google.protobuf.duration_pb2 import Duration

from data_plane.contract.wording import counted, waits_for
from data_plane.runtime.terminal import printable
from tokenplane.cli.admin import Admin, print_json
from tokenplane.cli.tables import local_time, seconds_text
from tokenplane.config.configuration import Configuration
from tokenplane.config.settings import OutputSettings, RequestSettings
from tokenplane.v1.history_pb2 import AttemptStory, GetRequestRequest, RequestStory


async def request(config: Configuration, admin: Admin) -> None:
    query = GetRequestRequest(request_id=config.get(RequestSettings).request_id)
    reply = await admin.call(admin.stub.GetRequest, query)
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print(
            "\n\n".join("\n".join(map(printable, _lines(timeline))) for timeline in reply.stories)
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
    steps = [
        (x.start, f"waited {_duration(x.duration)} for {waits_for(x.reason)}")
        for x in timeline.waits
    ]
    steps += [(attempt.start, _attempt(attempt)) for attempt in timeline.attempts]
    for start, step in sorted(steps, key=lambda each: each[0].ToNanoseconds()):
        yield f"  +{_duration(start):<8} {step}"


def _attempt(attempt: AttemptStory) -> str:
    role = "" if attempt.role == "mixed" else f" ({attempt.role})"
    cached = (
        f"{attempt.cached_tokens:,}"
        if attempt.HasField("cached_tokens")
        else f"about {attempt.expected_cached_tokens:,}"
    )
    outcome = f"{attempt.outcome}: {attempt.error}" if attempt.error else attempt.outcome
    sent = f"sent {counted(attempt.deltas, 'delta')} in {_duration(attempt.duration)}"
    return f"{attempt.engine}{role} had {cached} tokens cached, and {sent}; {outcome}"


def _duration(duration: Duration) -> str:
    return seconds_text(duration.ToNanoseconds() / 1e9)
