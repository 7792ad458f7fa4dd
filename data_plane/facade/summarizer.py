"""Runs the request for a compaction's summary, and repeats it if the context is too small.

A client often compacts because its conversation no longer fits, and has no other way to continue.
So when the prompt is too long, or leaves too little of the context for the summary, the request is
sent again with a shorter history. The client receives only the last answer.
"""

import asyncio
from collections.abc import Callable
from functools import partial

from data_plane.apis.translation.shortening import shortened
from data_plane.codec.requests import chat_request, request_json
from data_plane.contract.failure import Failure, failure_of
from data_plane.contract.inference import ClientSink, Inference
from data_plane.contract.overflow import is_prompt_too_long
from data_plane.contract.requests import max_tokens_of
from data_plane.runtime.large import off_loop_if_large
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

# The share of the history in each retry. Not every engine says by how much a prompt is too long.
_SHARES = (0.75, 0.5, 0.25, 0.1)
# A truncated summary that is longer than this share of its prompt did not lack context.
_AMPLE_SHARE = 0.25


class Summarizer:
    """The `RequestHandle` of the whole compaction, and the sink of each of its requests."""

    def __init__(self, inference: Inference, request: Request, key: str, sink: ClientSink) -> None:
        self._inference, self._key, self._sink = inference, key, sink
        self._is_accepted = self._is_truncated = False
        #: The current answer, as the calls that would pass it on to the client's sink.
        self._answer: list[Callable[[], None]] = []
        self._end: asyncio.Future[End]
        self._task = asyncio.create_task(self._run(request))

    def cancel(self) -> None:
        self._task.cancel()

    def pause(self) -> None: ...

    def unpause(self) -> None: ...

    def queued(self, is_queued: bool) -> None:
        self._sink.queued(is_queued)

    def accepted(self, origin: Origin) -> None:
        if not self._is_accepted:
            self._is_accepted = True
            self._sink.accepted(origin)

    def delta(self, text: str, token_id: int, kind: int, timestamp: float) -> None:
        self._answer.append(partial(self._sink.delta, text, token_id, kind, timestamp))

    def output(self, output: Output) -> None:
        self._is_truncated |= any(each.finish_reason == "length" for each in output.choices)
        self._answer.append(partial(self._sink.output, output))

    def end(self, end: End) -> None:
        if not self._end.done():
            self._end.set_result(end)

    async def _run(self, whole: Request) -> None:
        end, size = await self._ask(latest := whole), whole.ByteSize()
        for share in _SHARES:
            if not self._lacks_context(end, max_tokens_of(whole)):
                break
            try:
                shorter = await off_loop_if_large(size, _with_share, whole, share)
            except Failure:
                break
            if shorter.ByteSize() < latest.ByteSize():
                end = await self._ask(latest := shorter)
        for pass_on in self._answer:
            pass_on()
        self._sink.end(end)

    async def _ask(self, request: Request) -> End:
        self._answer, self._is_truncated = [], False
        self._end = asyncio.get_running_loop().create_future()
        handle = self._inference.start(_copy_of(request), self._key, self)
        try:
            return await self._end
        finally:
            handle.cancel()

    def _lacks_context(self, end: End, limit: int | None) -> bool:
        if (failure := failure_of(end)) is not None:
            return is_prompt_too_long(failure)
        enough = min(limit or float("inf"), _AMPLE_SHARE * end.usage.prompt_tokens)
        return self._is_truncated and end.usage.completion_tokens < enough


def _with_share(whole: Request, share: float) -> Request:
    chat = request_json(whole)
    body = chat_request(chat | {"messages": shortened(chat["messages"], share)})
    request = _copy_of(whole)
    request.chat.CopyFrom(body.chat)
    request.ClearField("json_messages")
    if body.HasField("json_messages"):
        request.json_messages.CopyFrom(body.json_messages)
    return request


def _copy_of(request: Request) -> Request:
    copy = Request()
    copy.CopyFrom(request)
    return copy
