"""Metrics and log lines for what facades did with Responses and Messages requests.

A facade reports dropped fields and the cause of a relay in the `Request`, so the counts are the
same whether it runs in this process or separately.
"""

import logging
from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

from control_plane.jobs.observer import Observer
from control_plane.jobs.records import JobRecord
from control_plane.observe.metrics import new_counter
from data_plane.contract.failure import Failure
from data_plane.contract.names import field_label

log = logging.getLogger("tokenplane.translation")

MAX_FIELDS = 128
_MAX_FIELDS_PER_REQUEST = 32


class TranslationReport(Observer, Collector):
    def __init__(self) -> None:
        self._ignored = Counter[str]()
        self._relayed = Counter[str]()

    def ended(self, job: JobRecord, failure: Failure | None) -> None:
        request = job.request
        if not job.tries:  # A request that no engine received was neither relayed nor degraded.
            return
        for name in request.ignored_fields[:_MAX_FIELDS_PER_REQUEST]:
            if label := _count(self._ignored, name):
                fields = {"field": label}
                log.info("a request field is dropped in translation", extra={"fields": fields})
        if request.relay_cause and (label := _count(self._relayed, request.relay_cause)):
            message = "requests are relayed, so their answers do not survive an engine failure"
            log.warning(message, extra={"fields": {"cause": label}})

    def collect(self) -> Iterator[Metric]:
        ignored = new_counter(
            "ignored_fields", "Requests from which translation dropped the field.", "field"
        )
        relayed = new_counter(
            "relayed_requests", "Responses and Messages requests that were relayed.", "cause"
        )
        for family, counts in ((ignored, self._ignored), (relayed, self._relayed)):
            for label, count in counts.items():
                family.add_metric((label,), count)
            yield family


def _count(counts: Counter[str], name: str) -> str:
    """Count a name. Return its label the first time, and "" after that."""
    label = field_label(name, counts, MAX_FIELDS)
    counts[label] += 1
    return label if counts[label] == 1 else ""
