"""One attempt to serve a request on this engine: the request, and the methods for answering it."""

import asyncio
from collections.abc import Callable, Sequence
from operator import index

import msgspec

from data_plane.contract.calls import new_call_id, read_calls
from data_plane.contract.deltas import (
    NO_TOKEN,
    REASONING,
    TEXT,
    TOOL_ARGUMENTS,
    as_output,
    is_opening,
)
from data_plane.contract.requests import max_tokens_of, resume_of, sampling_of
from data_plane.wire.steps import StepOutbox
from tokenplane.v1.engine_pb2 import Leg, Start
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_PREFILL
from tokenplane.v1.request_pb2 import Resume, Sampling
from tokenplane.v1.step_pb2 import End


class Attempt:
    """The argument of `Engine.generate`. Answer it with `send` and `finish`.

    Always stream: for a unary request, the control plane assembles the response. Call every method
    from the event loop's thread.
    """

    # The delta kinds that `delta` accepts.
    TEXT = TEXT
    REASONING = REASONING
    TOOL_ARGUMENTS = TOOL_ARGUMENTS

    def __init__(self, start: Start, outbox: StepOutbox) -> None:
        # The message that started the attempt.
        self.start = start
        # The client's request.
        self.request = start.request
        # Sent when `generate` returns. Set its usage and, on a decode leg, its KV fields.
        self.ending = End()
        # Backpressure: True while the client is not keeping up. `send` then waits.
        self.paused = False
        #: Whether any output has been sent.
        self.answered = False
        self._id = start.id
        self._size = 0
        # Called at the first token, which indicates that prefill is complete.
        self._on_first_token: Callable[[], None] | None = None
        # Whether the client accepts reasoning and tool arguments as deltas, the cheaper form.
        self.typed_deltas = start.typed_deltas
        self._may_omit_finish = True
        # For each choice, the number of tool calls started, including those before a resume.
        self._tool_calls: dict[int, int] = {}
        if resume := self.resume:
            earlier = {each.index: read_calls(each.tool_calls_json) for each in resume.choices}
            self._tool_calls = {choice: len(calls) for choice, calls in earlier.items() if calls}
        self._outbox = outbox
        self._unpaused: asyncio.Event | None = None
        self._hold: tuple[bytes, float] | None = None
        awaits_ticket = start.HasField("leg") and start.leg.ticket_follows
        self._ticket_received = asyncio.Event() if awaits_ticket else None

    @property
    def model(self) -> str:
        """The requested model, under the engine's own name for it."""
        return self.start.model

    @property
    def size(self) -> int:
        """The request's approximate size in bytes. Measuring a large one would copy it."""
        return self._size or self.request.ByteSize()

    @property
    def sampling(self) -> Sampling:
        return sampling_of(self.request)

    @property
    def max_tokens(self) -> int | None:
        """The client's output limit for each choice, including resumed tokens."""
        return max_tokens_of(self.request)

    @property
    def seed(self) -> int:
        """The seed to sample with. It stays the same when the answer is resumed."""
        return self.start.seed

    @property
    def prefix_hashes(self) -> Sequence[int]:
        """The router's block hashes.

        Hash i of n covers about the first (i + 1) / n of the prompt.
        """
        return self.start.prefix_hashes

    @property
    def resume(self) -> Resume | None:
        """The output that the client already has, or None if the answer is new.

        If the engine supports resuming, this ends at a point that its `abilities.reach` covers.
        """
        return resume_of(self.request)

    @property
    def leg(self) -> Leg | None:
        """This engine's part of the request, with disaggregated prefill and decode."""
        return self.start.leg if self.start.HasField("leg") else None

    @property
    def rank(self) -> int | None:
        """The data-parallel rank to run on, if the profile declares several."""
        return self.start.rank if self.start.HasField("rank") else None

    @property
    def computed_prompt(self) -> bool:
        """Whether output or usage has shown that prefill is complete."""
        return self.answered or self.ending.usage.prompt_tokens > 0

    async def ticket(self) -> bytes:
        """On a decode leg, return the prefill leg's ticket. Concurrent legs wait here for it."""
        if self._ticket_received is not None:
            await self._ticket_received.wait()
        return self.start.leg.ticket

    @property
    def prompt_text(self) -> str:
        """The text of the last message, or of the first prompt."""
        if messages := self.request.chat.messages:
            return messages[-1].content + "".join(part.text for part in messages[-1].parts)
        return next((prompt.text for prompt in self.request.completion.prompts), "")

    def accept(self, http_status: int = 0, content_type: str = "") -> None:
        """Confirm that the request will not be rejected.

        Call this before a long silence, such as a prefill. Sending output implies it.
        """
        self._outbox.accepted(self._id, Origin(http_status=http_status, content_type=content_type))

    def limit_resumption(self, reach: int) -> None:
        """Declare that this answer is certain to be continued only within `reach`, or 0 for never.

        Call it before any output. The router then does not preempt a background answer that its
        client is reading beyond that point. It implies `accept`.
        """
        self._outbox.accepted(self._id, Origin(certain_reach=reach))

    async def send(self, text: str, token_id: int = NO_TOKEN, choice: int = 0) -> None:
        """Send text, then wait while the attempt is paused. Pass `token_id` even for empty text."""
        await self._send(text, token_id, TEXT, choice)

    async def send_reasoning(self, text: str, token_id: int = NO_TOKEN, choice: int = 0) -> None:
        """Like `send`, for the model's reasoning."""
        await self._send(text, token_id, REASONING, choice)

    async def send_tool_call(self, name: str, id: str = "", choice: int = 0) -> None:
        """Start the next tool call. A random id is generated if `id` is empty."""
        number = self._tool_calls.get(choice, 0)
        self._tool_calls[choice] = number + 1
        call = {"index": number, "id": id or new_call_id(), "type": "function"}
        piece = msgspec.json.encode([call | {"function": {"name": name, "arguments": ""}}])
        self._put(Output(choices=[Choice(index=choice, tool_calls_json=piece.decode())]), choice)
        await self._yield()

    async def send_tool_arguments(
        self, text: str, token_id: int = NO_TOKEN, choice: int = 0
    ) -> None:
        """Send the next fragment of the current tool call's JSON arguments."""
        if choice not in self._tool_calls:
            raise ValueError("begin the call with send_tool_call first")
        await self._send(text, token_id, TOOL_ARGUMENTS + self._tool_calls[choice] - 1, choice)

    def text(self, text: str, token_id: int = NO_TOKEN) -> None:
        """Send text for choice 0 without waiting. The caller must respect `paused`."""
        self.delta(text, token_id)

    def delta(
        self, text: str, token_id: int = NO_TOKEN, kind: int = TEXT, timestamp: float = 0.0
    ) -> None:
        """Like `text`, for any kind: TEXT, REASONING, or TOOL_ARGUMENTS plus the call's index."""
        # Validate now. The frame is built later, where an error would fail every attempt in it.
        if not (isinstance(text, str) and NO_TOKEN <= index(token_id) < 2**31):
            raise ValueError(f"not a text and a token id: {type(text).__name__}, {token_id}")
        if not 0 <= index(kind) < 2**31:
            raise ValueError(f"not a kind of delta: {kind}")
        if kind == TEXT or self.typed_deltas:
            self.answered = True
            if self._on_first_token:
                self._first_token()
            self._outbox.delta(self._id, text, token_id, kind, float(timestamp))
        else:
            self._put(as_output(text, token_id, kind), 0)

    def unchecked_deltas(self) -> tuple[StepOutbox, int]:
        """Return the outbox and id for sending deltas without the validation in `delta`.

        The caller must have sent output already, and must respect `typed_deltas`.
        """
        self._first_token()
        return self._outbox, self._id

    def output(self, output: Output) -> None:
        """Send any other output without waiting: logprobs, complete tool calls, embeddings."""
        self.answered, self._may_omit_finish = True, False
        if self._on_first_token and not is_opening(output):
            self._first_token()
        self._outbox.output(self._id, output)

    def finish(self, reason: str = "", choice: int = 0) -> None:
        """Finish a choice. `reason` defaults to "stop", or "tool_calls" after `send_tool_call`.

        This is optional if there is only one choice and `output` was never called.
        """
        reason = reason or ("tool_calls" if choice in self._tool_calls else "stop")
        self.output(Output(choices=[Choice(index=choice, finish_reason=reason)]))

    def usage(
        self, prompt_tokens: int, completion_tokens: int, cached_tokens: int | None = None
    ) -> None:
        """Set the token counts of the whole request, resumed tokens included."""
        usage = self.ending.usage
        usage.prompt_tokens, usage.completion_tokens = prompt_tokens, completion_tokens
        usage.total_tokens = prompt_tokens + completion_tokens
        if cached_tokens is not None:
            usage.cached_tokens = cached_tokens

    def count_prompt(self, prompt_tokens: int) -> None:
        """Report the prompt size early, so that a client that disconnects is charged for it."""
        self._outbox.counted(self.start.id, prompt_tokens)

    def count_retry(self) -> None:
        """Record a retry against an upstream server, for the metrics and the retry budget."""
        self.ending.retries += 1

    def hold(self, ticket: bytes, expiry: float = 60.0) -> None:
        """On a prefill leg, declare that the KV is held under `ticket` for the decode leg.

        `Engine.release` is then called exactly once, at most `expiry` seconds after the attempt
        ends.
        """
        self.ending.ticket = ticket
        self._hold = (ticket, expiry)

    async def unpaused(self) -> None:
        """Wait until the client has caught up."""
        while self.paused:
            self._unpaused = self._unpaused or asyncio.Event()
            await self._unpaused.wait()

    async def _send(self, text: str, token_id: int, kind: int, choice: int) -> None:
        if choice:
            self._put(as_output(text, token_id, kind, choice), choice)
        else:
            self.delta(text, token_id, kind)
        await self._yield()

    async def _yield(self) -> None:
        await self.unpaused()
        await asyncio.sleep(0)  # Yield, so that an engine that never awaits cannot starve its link.

    def _put(self, output: Output, choice: int) -> None:
        """Send an `Output` in place of a delta."""
        self.answered = True
        self._may_omit_finish &= not choice
        self._first_token()
        self._outbox.output(self._id, output)

    def _first_token(self) -> None:
        if (callback := self._on_first_token) is not None:
            self._on_first_token = None
            callback()

    def _needs_finish(self) -> bool:
        """Whether choice 0 has output, from this or an earlier attempt, but no finish reason."""
        if not self._may_omit_finish or self.start.leg.role == ROLE_PREFILL:
            return False
        earlier = self.resume.choices if self.resume else ()
        return self.answered or any(not each.index and not each.finish_reason for each in earlier)

    def _set_ticket(self, ticket: bytes) -> None:
        if self._ticket_received is not None:
            self.start.leg.ticket = ticket
            self._ticket_received.set()

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        if not paused and self._unpaused:
            self._unpaused.set()
            self._unpaused = None
