"""How metrics, logs and traces see requests. Nothing here is called per token."""

from dataclasses import dataclass

from control_plane.jobs.records import AttemptRecord, JobRecord
from data_plane.contract.failure import Failure
from tokenplane.v1.error_pb2 import Reason


class Observer:
    """Override what you need. No method may raise or block."""

    def admitted(self, job: JobRecord) -> None:
        """A request has arrived. `ended` follows once, also if it is refused at once."""

    def attempt_started(self, attempt: AttemptRecord) -> None:
        """An attempt has its lease. Setting `attempt.traceparent` here reaches the engine."""

    def attempt_ended(self, attempt: AttemptRecord, failure: Failure | None) -> None:
        """An attempt's lease has ended. A prefill leg can outlast its job."""

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        """The client has its ending, or has left."""

    def refused(self, reason: Reason.ValueType) -> None:
        """A request was refused before it became a job."""


@dataclass(slots=True)
class Totals:
    """The counts that the control plane keeps by itself."""

    requests: int = 0
    failures: int = 0
    #: Brought up to date at each sweep, so it also moves while answers are under way.
    output_tokens: int = 0
    first_tokens: int = 0
    first_token_seconds: float = 0.0
    #: Held KVs that engines could not free.
    stranded: int = 0
