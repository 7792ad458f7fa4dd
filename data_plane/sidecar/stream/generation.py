"""Runs one attempt at a chat, a completion or embeddings.

The client's body is adapted to the engine, split into one request per choice if it is a hand-off or
a continuation, and sent. A `Reader` passes each reply to the attempt's `Answer`.
"""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any

import msgspec

from data_plane.apis.embeddings import is_binary
from data_plane.codec.jsontext import Object, dump
from data_plane.codec.large_requests import large_request_json
from data_plane.codec.requests import request_json
from data_plane.contract.failure import Failure
from data_plane.contract.resume_capability import REGENERATE_ONLY, has_begun
from data_plane.runtime.large import off_loop, off_loop_if_large
from data_plane.sdk.attempt import Attempt
from data_plane.sdk.relaxing import can_relax
from data_plane.sidecar.engines.dialect import Dialect
from data_plane.sidecar.handoff.fields import drop_hand_off_fields
from data_plane.sidecar.handoff.shared import KvConnector
from data_plane.sidecar.probe.kv_events.follower import Watch
from data_plane.sidecar.resume.harmony import must_hold_preamble
from data_plane.sidecar.resume.rewrite import resume
from data_plane.sidecar.resume.support import certain_capability
from data_plane.sidecar.stream.answer import Answer
from data_plane.sidecar.stream.output_limit import clamp_chat_limit
from data_plane.sidecar.stream.reader import Reader
from data_plane.sidecar.upstream import usage
from data_plane.sidecar.upstream.request import (
    UpstreamRequest,
    fan_out,
    prefer_client_rank,
    request_of,
)
from data_plane.sidecar.upstream.splice import cannot_resume
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.error_pb2 import (
    REASON_CONTEXT_EXCEEDED,
    REASON_INVALID_REQUEST,
    REASON_UNSUPPORTED,
)
from tokenplane.v1.output_pb2 import Output, Usage
from tokenplane.v1.profile_pb2 import REACH_REASONING, ROLE_PREFILL
from tokenplane.v1.request_pb2 import PRIORITY_BACKGROUND

_SERIALIZE_IN_THREAD_BYTES = 1 << 20
_REFUSALS = (REASON_INVALID_REQUEST, REASON_CONTEXT_EXCEEDED)


class Generation:
    def __init__(
        self,
        dialect: Dialect,
        connector: KvConnector,
        attempt: Attempt,
        watch: Watch | None,
        size: int,
    ) -> None:
        """`size` is the size of the request in bytes."""
        self._size = size
        self._dialect = dialect
        self._watch = watch
        self._connector = connector
        self._attempt = attempt
        self._leg = attempt.leg
        self._resume = attempt.resume
        #: The fields that the sidecar added to learn the usage and the token ids.
        self._added: list[str] = []
        #: Added fields that the engine rejected. This is not remembered for other requests.
        self._refused: set[str] = set()
        #: For a background request, which the router may preempt within this resume capability.
        self._certain_capability: int | None = None

    async def run(self) -> None:
        try:
            await self._run()
        except Failure as failure:
            if failure.reason not in _REFUSALS or can_relax(self._attempt, failure):
                raise
            # An engine accepted the original request, so the rewritten one is at fault.
            if self._resume:
                raise cannot_resume(failure.message) from None
            refused = [key for key in self._added if key in failure.message]
            if not refused or self._leg or self._attempt.answered:
                raise
            # The engine rejected a field that the sidecar added, so retry without it.
            self._refused.update(refused)
            self._attempt.count_retry()
            await self.run()

    async def _run(self) -> None:
        attempt, whole = self._attempt, await self._upstream_request()
        if attempt.request.count_tokens and await self._count(whole):
            return
        if self._leg is not None and self._dialect.handoff.needs_one_engine(whole):
            if self._leg.role == ROLE_PREFILL:
                return
            self._leg = None  # The decode engine runs the whole request.
        leg = self._leg
        if self._watch is not None:
            self._watch.get_ids(self._dialect.tokenizer, whole, attempt.model)

        # Split by choice: transferred KV can be consumed once, and continued choices differ in
        # prompt.
        split = leg is not None or self._resume is not None
        requests = list(fan_out(whole, max(attempt.sampling.n, 1))) if split else [whole]
        joined = len(requests) > 1 or self._resume is not None
        answer = Answer(attempt, whole.kind, joined, self._added)
        if self._resume:
            begun = {
                progress.index: progress for progress in self._resume.choices if has_begun(progress)
            }
            await _run_all(
                resume(self._dialect, attempt, request, begun[request.index])
                for request in requests
                if request.index in begun
            )
            if not self._connector.works_alone and any(each.follow_up for each in requests):
                raise cannot_resume("it needs two requests, and a hand-off serves only one")
        if leg is not None and leg.role == ROLE_PREFILL:
            await self._prefill(leg, [request for request in requests if not _is_finished(request)])
            return
        if leg is not None and not self._connector.together:
            answer.cached_tokens = leg.prefill_usage.cached_tokens
        await _run_all(self._generate(answer, request) for request in requests)
        await answer.end()

    async def _upstream_request(self) -> UpstreamRequest:
        attempt, dialect, request = self._attempt, self._dialect, self._attempt.request
        if request.HasField("embedding") and is_binary(request.embedding.encoding_format):
            raise Failure.invalid("embeddings as bytes come only over HTTP", "encoding_format")
        size = self._size
        if request.HasField("json_messages") and self._resume is None:
            # The messages are copied without being parsed.
            size, body = 0, request_json(request, False)
        elif size > _SERIALIZE_IN_THREAD_BYTES and not self._reads_prompt():
            body = await off_loop(large_request_json, request)
        else:
            body = await off_loop_if_large(size, request_json, request)
        drop_hand_off_fields(body)
        whole = request_of(attempt, body, size)
        prefer_client_rank(attempt, whole, dialect.requests.rank_field)
        if request.clamp_max_tokens:
            clamp_chat_limit(dialect.requests, attempt.model, body)
        await dialect.requests.adapt(whole, attempt.model)
        if request.stream:
            whole.holds_preamble = must_hold_preamble(dialect, attempt.model, whole)
            fields = dialect.requests.stream_additions(whole)
            if request.priority == PRIORITY_BACKGROUND:
                self._certain_capability = self._capability_for(whole)
            if self._needs_seed(whole):
                fields["seed"] = attempt.seed % (1 << 31)
            for key in self._refused:
                fields.pop(key, None)
            self._added = list(fields)
            body |= fields
            whole.hides_reasoning = "include_reasoning" in fields
        return whole

    def _reads_prompt(self) -> bool:
        """Whether the sidecar may need to parse the prompt, instead of only forwarding it."""
        request = self._attempt.request
        if request.HasField("completion"):
            is_cut = request.completion.sampling.HasField("truncate_prompt_tokens")
            if is_cut or self._leg is not None or self._dialect.requests.takes_one_prompt:
                return True
        return self._resume is not None

    def _needs_seed(self, request: UpstreamRequest) -> bool:
        """Whether to add a seed, without which a regenerated answer would differ from the first.

        It is omitted if continuation is certain to work, because on vLLM one seeded request makes
        its whole batch use a slower sampler.
        """
        body = request.body
        if body.get("seed") is not None or body.get("temperature") == 0 or request.choices > 1:
            return False
        return self._capability_for(request) < REACH_REASONING

    def _capability_for(self, request: UpstreamRequest) -> int:
        # Half of a pair cannot make the second request that continuing gpt-oss takes.
        if request.kind == "chat" and not self._connector.works_alone:
            return REGENERATE_ONLY
        return certain_capability(self._dialect, self._attempt.model, request)

    async def _count(self, request: UpstreamRequest) -> bool:
        """Count the prompt's tokens with the tokenizer. False if it takes a generation instead."""
        dialect, works_alone = self._dialect, self._connector.works_alone
        if not dialect.tokenizer.needs_generation and (
            ids := await dialect.tokenizer.chat_ids(request.body)
        ):
            self._attempt.output(Output(usage=Usage(prompt_tokens=len(ids))))
            return True
        if not works_alone:
            raise Failure(REASON_UNSUPPORTED, "this engine cannot count tokens without a partner")
        return False

    async def _generate(self, answer: Answer, request: UpstreamRequest) -> None:
        attempt, leg = self._attempt, self._leg
        if _is_finished(request):
            self._close(answer, request)
            return
        if leg is None:
            await self._read(answer, request, None)
        else:
            ticket = tickets_of(leg.ticket).get(request.index)
            async with self._connector.decode(attempt, request, leg, ticket):
                await self._read(answer, request, leg)
        if request.follow_up and (following := await request.follow_up()):
            await self._read(answer, following, None)
        if (splice := request.splice) and splice.finish:
            # A stop string spanned the splice, so the engine missed it. Count only up to there.
            tokens = len(await self._dialect.tokenizer.tokenize(attempt.model, splice.written))
            new = max(tokens + splice.reasoning_tokens - splice.tokens, 1)
            answer.count(request, usage.counts(splice.context_tokens, new))

    async def _read(self, answer: Answer, request: UpstreamRequest, leg: Leg | None) -> None:
        attempt, upstream = self._attempt, self._dialect.upstream
        async with upstream.send(
            request, request.body, leg is not None, attempt.count_retry
        ) as reply:
            if leg is not None and self._connector.brings_logprobs(request):
                request.prompt_logprobs = tickets_of(await attempt.ticket()).get(request.index)
            reader = Reader(self._dialect, answer, request)
            if not attempt.request.stream:
                await reader.read_unary(reply)
                return
            if self._certain_capability is not None:
                attempt.limit_resumption(self._certain_capability)
            # Otherwise another of its requests may still be rejected.
            elif leg is None and not answer.joined:
                attempt.accept()
            await reader.read_stream(reply)

    def _close(self, answer: Answer, request: UpstreamRequest) -> None:
        """Count a continued choice that has nothing left to generate, and end it if it is open."""
        assert request.splice and self._resume
        splice = request.splice
        answer.count(request, usage.counts(splice.context_tokens, 0))
        if not any(
            each.finish_reason for each in self._resume.choices if each.index == request.index
        ):
            answer.finish(request, splice.pass_on("", last=True), splice.finish)

    async def _prefill(self, leg: Leg, requests: list[UpstreamRequest]) -> None:
        tickets: dict[int, Object] = {}
        total: Object = {}

        async def prefill(request: UpstreamRequest) -> None:
            ticket, counts = await self._connector.prefill(request, leg)
            self._dialect.upstream.progress.note()
            usage.add(total, usage.share_of(request, counts))
            if ticket is None:
                return
            tickets[request.index] = ticket
            # Register the KV now, so that it is released if another choice fails.
            if not self._connector.together:
                self._attempt.hold(dump(tickets), self._connector.expiry)

        await _run_all(map(prefill, requests))
        if tickets:
            self._attempt.ending.ticket = dump(tickets)
        self._attempt.usage(total.get("prompt_tokens", 0), 0, usage.cached_tokens(total))


def tickets_of(ticket: bytes) -> dict[int, Object]:
    """Decode a leg's ticket into the tickets of its choices, by index."""
    return msgspec.json.decode(ticket or b"{}", type=dict[int, Object])


def _is_finished(request: UpstreamRequest) -> bool:
    return request.splice is not None and bool(request.splice.finish)


async def _run_all(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Run coroutines concurrently. The first failure cancels the others, and is raised."""
    coroutines = list(work)
    if len(coroutines) == 1:
        await coroutines[0]
        return
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in coroutines:
                group.create_task(coroutine)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
