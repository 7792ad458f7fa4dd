"""Dropped fields and relays in the metrics, the log and the fleet's status."""

import logging
from types import SimpleNamespace

from control_plane.observe.rates import Rates
from control_plane.observe.translation import MAX_FIELDS, TranslationReport
from tokenplane.v1.request_pb2 import Request


def test_labels_and_log_lines_stay_bounded_whatever_clients_send(caplog):
    caplog.set_level(logging.INFO, "tokenplane")
    report, rates = TranslationReport(), Rates(lambda: 0.0)
    for name in ["known", 'a"\nb', *(f"field{number}" for number in range(1000)), "known"]:
        request = Request(ignored_fields=[name], relay_cause=name)
        report.ended(SimpleNamespace(request=request, tries=1), None)
        rates.now("m").count_relay(name)
    for family in report.collect():
        counts = {next(iter(each.labels.values())): each.value for each in family.samples}
        assert len(counts) == MAX_FIELDS and sum(counts.values()) == 1003
        assert counts["known"] == 2 and 'a"\nb' not in counts
    assert len(caplog.records) == 2 * MAX_FIELDS
    relayed = rates.recent("m", 300).relayed
    assert len(relayed) < 10 and relayed["known"] == 2 and sum(relayed.values()) == 1003
