"""The hooks for metrics, logs, traces and the history. Nothing here is called per token."""

from dataclasses import dataclass

from control_plane.fleet.engine import Engine
from control_plane.jobs.records import AttemptRecord, JobRecord
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import Reason
from tokenplane.v1.poison_pb2 import PoisonRequest


class Observer:
    """Override what you need. No method may raise or block."""

    def admitted(self, job: JobRecord) -> None:
        """A request has arrived. `ended` follows once, even if it is refused at once."""

    def attempt_started(self, attempt: AttemptRecord) -> None:
        """An attempt has its lease. Setting `attempt.traceparent` here reaches the engine."""

    def first_token(self, attempt: AttemptRecord) -> None:
        """An attempt has produced its first token, or all of a unary answer."""

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        """An attempt's lease has ended. A prefill leg can outlast its job."""

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        """The client has its ending, or has left."""

    def refused(self, reason: Reason.ValueType) -> None:
        """A request was refused before it became a job."""

    def generated(self, job: JobRecord, tokens: int) -> None:
        """More tokens of a job's answer have arrived. They are counted at each sweep."""

    def engine_changed(self, engine: Engine) -> None:
        """An engine has attached, or its state may have changed."""

    def engine_left(self, engine: Engine) -> None:
        """An engine's link has ended. Its attempts end after this."""

    def poison_found(self, entry: PoisonRequest) -> None: ...

    def swept(self) -> None:
        """Called about once a second."""


@dataclass(slots=True)
class Totals:
    """The counts that the control plane keeps by itself."""

    requests: int = 0
    failures: int = 0
    #: Updated at each sweep, so it includes answers that are still streaming.
    output_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    #: KV caches that prefill engines kept for a hand-off and could not free.
    stranded: int = 0
    #: Background attempts that were ended for other requests.
    preemptions: int = 0
