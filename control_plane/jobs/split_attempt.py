"""One try of a request on a prefill/decode pair. Each of the two *legs* is an `Attempt`.

1. Reserve a slot on the decode engine, so that the KV cache will have somewhere to go.
2. Run the prefill leg. It ends with a ticket, by which the decode engine finds the KV cache.
3. Run the decode leg. With a transfer method that needs both legs running together, it starts in
   step 2 and the ticket follows.
4. At decode's first token, or on any failure, let the prefill engine free the KV cache.

The ticket and each engine's contact details are opaque to the control plane.
"""

import copy

from control_plane.jobs.attempt import CANCELLED, Attempt, Guard, OnEnd
from control_plane.jobs.context import JobContext
from control_plane.jobs.records import JobRecord
from control_plane.routing.lease import Lease, Leases
from data_plane.contract.failure import Failure
from data_plane.contract.inference import Sink
from tokenplane.v1.engine_pb2 import Leg
from tokenplane.v1.profile_pb2 import ROLE_DECODE, ROLE_PREFILL, Transfer

# A prefill leg that runs beside decode may still be writing its own reply when decode is done.
_PREFILL_GRACE_SECONDS = 5.0


class SplitAttempt:
    """Has the interface of a single attempt. When one leg fails, the other is cancelled."""

    def __init__(
        self, context: JobContext, job: JobRecord, leases: Leases, on_end: OnEnd, guard: Guard
    ) -> None:
        decode, prefill, method = leases
        assert prefill is not None
        self._context, self._on_end = context, on_end
        self.prefill = Attempt(context, job, prefill, self._prefill_ended, guard)
        self.decode = Attempt(context, job, decode, self._decode_ended, guard)
        handle = context.rng.getrandbits(63)
        sender, receiver = _transfer(prefill, method), _transfer(decode, method)
        self._together = sender.together or receiver.together
        self._prefill_leg = Leg(
            role=ROLE_PREFILL,
            method=method,
            handle=handle,
            partner=receiver.contact,
            partner_rank=decode.target.rank,
        )
        self._decode_leg = Leg(
            role=ROLE_DECODE,
            method=method,
            handle=handle,
            partner=sender.contact,
            partner_rank=prefill.target.rank,
            ticket_follows=self._together,
        )
        self._decoding = False
        self._holds_kv = False
        # Until prefill has ended it may still refuse, and the client must get that status.
        self.prefill.may_announce = self.decode.may_announce = False

    @property
    def deltas(self) -> int:
        return self.decode.deltas

    @property
    def open(self) -> bool:
        return self.decode.open

    @property
    def legs(self) -> tuple[Attempt, ...]:
        return self.prefill, self.decode

    def start(self) -> None:
        self.decode.on_reserved = self._reserved
        self.decode.on_first_token = self._release
        self.decode.reserve(self._context.settings.first_token_timeout)

    def pause(self, paused: bool) -> None:
        if self._decoding:
            self.decode.pause(paused)

    def set_aside(self, answer: Sink) -> None:
        self.decode.set_aside(answer)
        if not self._decoding:  # The second attempt will change the request's resume point.
            self.prefill.request = self.decode.request = copy.deepcopy(self.decode.request)

    def check(self, now: float) -> None:
        if self.prefill.open and not self.decode.deltas:
            # While the reservation is outstanding, the request is waiting for the decode engine.
            (self.decode if self.decode.on_reserved else self.prefill).check(now)
        else:
            self.decode.check(now)

    def cancel(self, why: Failure = CANCELLED) -> None:
        self.decode.cancel(why)
        self.prefill.cancel(why)
        self._release(picked_up=False)

    def _reserved(self) -> None:
        self.prefill.start(self._prefill_leg)
        if self._together and self.decode.open:
            self._start_decode()

    def _start_decode(self) -> None:
        self._decoding = True
        self.decode.start(self._decode_leg)

    def _prefill_ended(self, prefill: Attempt, failure: Failure | None) -> None:
        if failure is None and prefill.ending is not None:
            self._holds_kv = True
            self.decode.may_announce = not prefill.job.has_fallback
            if self._together and self.decode.open:
                self.decode.engine.link.pass_ticket(self.decode.id, prefill.ending.ticket)
            if self.decode.deltas or not self.decode.open:
                self._release()
            elif not self._decoding:
                self.decode.on_reserved = None
                self._decode_leg.ticket = prefill.ending.ticket
                self._decode_leg.prefill_usage.CopyFrom(prefill.ending.usage)
                self._start_decode()
        elif self.decode.open and not self.decode.deltas:
            self.decode.cancel()
            self._on_end(prefill, failure)

    def _decode_ended(self, decode: Attempt, failure: Failure | None) -> None:
        if failure is not None:
            self.cancel()
        else:
            self._release()
            if self.prefill.open:
                self._context.clock.call_later(_PREFILL_GRACE_SECONDS, self.prefill.cancel)
        self._on_end(decode, failure)

    def _release(self, picked_up: bool = True) -> None:
        if self._holds_kv:
            self._holds_kv = False
            self.prefill.engine.link.release(self.prefill.id, picked_up)


def _transfer(lease: Lease, method: str) -> Transfer:
    return next(each for each in lease.engine.profile.transfers if each.method == method)
