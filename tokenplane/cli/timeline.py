"""`tokenplane request ID`: what happened to one request."""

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
    asked = GetRequestRequest(request_id=config.get(RequestSettings).request_id)
    reply = await admin.call(admin.stub.GetRequest, asked)
    if config.get(OutputSettings).json:
        print_json(reply)
    else:
        print("\n\n".join("\n".join(map(printable, _lines(story))) for story in reply.stories))


def _lines(story: RequestStory) -> Iterator[str]:
    outcome = f"{story.outcome}: {story.error}" if story.error else story.outcome
    yield f"{story.request_id}: {outcome}"
    team = f" of team {story.team}" if story.team != story.caller else ""
    yield f"  came      {local_time(story.time)} from {story.caller}{team}, to {story.replica}"
    if story.session:
        yield f"  session   {story.session}"
    asked = (
        f", asked for as {story.asked_model}" if story.asked_model not in ("", story.model) else ""
    )
    yield f"  model     {story.model or 'none'}{asked}"
    first = (
        f", with the first token after {_span(story.first_token)}"
        if story.HasField("first_token")
        else ""
    )
    yield f"  took      {_span(story.duration)}{first}"
    if story.HasField("usage"):
        usage = story.usage
        yield (
            f"  usage     {usage.prompt_tokens:,} prompt tokens ({usage.cached_tokens:,} cached), "
            f"{counted(usage.completion_tokens, 'output token')}"
        )
    steps = [
        (x.start, f"waited {_span(x.duration)} for {waits_for(x.reason)}") for x in story.waits
    ]
    steps += [(attempt.start, _attempt(attempt)) for attempt in story.attempts]
    for start, step in sorted(steps, key=lambda each: each[0].ToNanoseconds()):
        yield f"  +{_span(start):<8} {step}"


def _attempt(attempt: AttemptStory) -> str:
    role = "" if attempt.role == "mixed" else f" ({attempt.role})"
    cached = (
        f"{attempt.cached_tokens:,}"
        if attempt.HasField("cached_tokens")
        else f"about {attempt.expected_cached_tokens:,}"
    )
    outcome = f"{attempt.outcome}: {attempt.error}" if attempt.error else attempt.outcome
    gave = f"gave {counted(attempt.deltas, 'piece')} in {_span(attempt.duration)}"
    return f"{attempt.engine}{role} had {cached} tokens cached, and {gave}; {outcome}"


def _span(duration: Duration) -> str:
    return seconds_text(duration.ToNanoseconds() / 1e9)
