"""The table that says how each admin RPC is fanned out over replicas and merged."""

import pytest

from control_plane.services.replicas.merge import Fields
from control_plane.services.replicas.table import RPCS, Fanout
from tokenplane.v1 import admin_pb2 as pb

METHODS = pb.DESCRIPTOR.services_by_name["AdminService"].methods_by_name


def test_every_rpc_has_a_row():
    assert set(RPCS) == set(METHODS)


@pytest.mark.parametrize("name", RPCS)
def test_a_row_fits_its_response(name):
    fanout, merge, method = RPCS[name].fanout, RPCS[name].merge, METHODS[name]
    fields = set(method.output_type.fields_by_name)
    assert ("missed" in fields) == (fanout is not Fanout.LOCAL)
    if fanout is not Fanout.LOCAL:
        assert method.server_streaming == (fanout is Fanout.POLL)
    if fanout not in (Fanout.LOCAL, Fanout.POLL, Fanout.REPLICATED) and isinstance(merge, Fields):
        named = [*merge.summed, *merge.concatenated, *merge.first]
        assert sorted(named) == sorted(fields - {"scope", "missed"})


def test_fields_are_merged_by_their_rule_whatever_their_type():
    merge = Fields(summed=("waiting", "output_tokens"), first=("running",))
    parts = [pb.Totals(waiting=n, output_tokens=n, running=n) for n in (1, 2)]
    assert merge(None, parts) == pb.Totals(waiting=3, output_tokens=3, running=1)


def test_a_reset_adds_the_dropped_requests_and_lists_every_engine():
    parts = [pb.ResetSchedulerResponse(dropped=2, not_cleared=[{"engine": x}]) for x in "ab"]
    whole = RPCS["ResetScheduler"].merge(pb.ResetSchedulerRequest(), parts)
    assert (whole.dropped, [each.engine for each in whole.not_cleared]) == (4, ["a", "b"])
