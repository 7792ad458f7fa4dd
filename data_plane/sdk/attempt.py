"""One try of one request on this engine: what was asked, and the way to answer."""

import asyncio
from collections.abc import Sequence
from operator import index

from data_plane.transport.requests import max_tokens_of, resume_of, sampling_of
from data_plane.transport.seam import NO_TOKEN
from data_plane.transport.steps import StepOutbox
from tokenplane.v1.engine_pb2 import Leg, Start
from tokenplane.v1.output_pb2 import Choice, Origin, Output
from tokenplane.v1.profile_pb2 import ROLE_PREFILL
from tokenplane.v1.request_pb2 import Resume, Sampling
from tokenplane.v1.step_pb2 import End


class Attempt:
    """Answer with `send` and `finish`. Call every method from the event loop's thread.

    Stream whether or not the client does: for a plain request the control plane joins the pieces.
    """

    def __init__(self, start: Start, outbox: StepOutbox) -> None:
        #: The message that began the attempt.
        self.start = start
        #: What the client sent.
        self.request = start.request
        #: Sent when `generate` returns. Set its usage, and for a decode leg its KV fields.
        self.ending = End()
        #: Whether the client has fallen behind. `send` then waits.
        self.paused = False
        #: Whether any output has been sent.
        self.answered = False
        self._id = start.id
        self._only_text = True
        self._outbox = outbox
        self._unpaused: asyncio.Event | None = None
        self._hold: tuple[bytes, float] | None = None
        self._ticket_came = asyncio.Event() if start.leg.ticket_follows else None

    @property
    def model(self) -> str:
        """The engine's own name for the model to use."""
        return self.start.model

    @property
    def sampling(self) -> Sampling:
        return sampling_of(self.request)

    @property
    def max_tokens(self) -> int | None:
        """The client's limit for the whole of each choice, resumed tokens included."""
        return max_tokens_of(self.request)

    @property
    def seed(self) -> int:
        """The seed to sample with. It stays the same when the answer is resumed."""
        return self.start.seed

    @property
    def prefix_hashes(self) -> Sequence[int]:
        """Hash i of n stands for about the first (i + 1) / n of the prompt's tokens."""
        return self.start.prefix_hashes

    @property
    def resume(self) -> Resume | None:
        """What the client already has. Set only if the profile says `abilities.resumes`."""
        return resume_of(self.request)

    @property
    def leg(self) -> Leg | None:
        """This engine's half, if the request is split between a prefill and a decode engine."""
        return self.start.leg if self.start.HasField("leg") else None

    @property
    def rank(self) -> int | None:
        """The data-parallel rank to run on, if the profile says that there are several."""
        return self.start.rank if self.start.HasField("rank") else None

    async def ticket(self) -> bytes:
        """On a decode leg: the prefill leg's ticket. Legs that run together wait for it."""
        if self._ticket_came is not None:
            await self._ticket_came.wait()
        return self.start.leg.ticket

    @property
    def prompt_text(self) -> str:
        """The text of the last message, or of the first prompt."""
        if messages := self.request.chat.messages:
            return messages[-1].content + "".join(part.text for part in messages[-1].parts)
        return next((prompt.text for prompt in self.request.completion.prompts), "")

    def accept(self, http_status: int = 0, content_type: str = "") -> None:
        """Say that the request will not be refused, ahead of a long silence. Output says so too."""
        self._outbox.accepted(self._id, Origin(http_status=http_status, content_type=content_type))

    async def send(self, text: str, token_id: int = NO_TOKEN, choice: int = 0) -> None:
        """Send a delta, then wait while the client is behind. Give the id even with no text."""
        if choice:
            token_ids = [] if token_id == NO_TOKEN else [token_id]
            self.output(Output(choices=[Choice(index=choice, text=text, token_ids=token_ids)]))
        else:
            self.text(text, token_id)
        await self.unpaused()
        await asyncio.sleep(0)  # An engine that never waits must not starve its own link.

    def text(self, text: str, token_id: int = NO_TOKEN) -> None:
        """Send a delta of choice 0 without waiting. The caller must heed `paused`."""
        # The frame is built later, where an error would be every attempt's.
        if not isinstance(text, str) or not NO_TOKEN <= index(token_id) < 2**31:
            raise ValueError(f"not a text and a token id: {type(text).__name__}, {token_id}")
        self.answered = True
        self._outbox.text(self._id, text, token_id)

    def output(self, output: Output) -> None:
        """Send anything else without waiting: other choices, logprobs, tool calls, vectors."""
        self.answered, self._only_text = True, False
        self._outbox.output(self._id, output)

    def finish(self, reason: str = "stop", choice: int = 0) -> None:
        """End a choice. An engine that sent nothing but text may leave "stop" unsaid."""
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

    def hold(self, ticket: bytes, expiry: float = 60.0) -> None:
        """On a prefill leg: KV now waits under `ticket`, which goes to the decode leg.

        `Engine.release` follows once, at the latest `expiry` seconds after the attempt ends.
        """
        self.ending.ticket = ticket
        self._hold = (ticket, expiry)

    async def unpaused(self) -> None:
        """Wait until the client has caught up."""
        while self.paused:
            self._unpaused = self._unpaused or asyncio.Event()
            await self._unpaused.wait()

    def _left_open(self) -> bool:
        """Whether the client has had plain deltas, from here or before, and nothing to end them."""
        if not self._only_text or self.start.leg.role == ROLE_PREFILL:
            return False
        earlier = self.resume.choices if self.resume else ()
        return self.answered or any(not each.index and not each.finish_reason for each in earlier)

    def _set_ticket(self, ticket: bytes) -> None:
        if self._ticket_came is not None:
            self.start.leg.ticket = ticket
            self._ticket_came.set()

    def _set_paused(self, paused: bool) -> None:
        self.paused = paused
        if not paused and self._unpaused:
            self._unpaused.set()
            self._unpaused = None
