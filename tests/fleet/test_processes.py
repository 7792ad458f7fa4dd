import itertools

from control_plane.fleet.processes import Processes
from data_plane.wire.presence import Presence
from tokenplane.v1.process_pb2 import ReplicaCard


def test_engines_that_know_the_same_replicas_cost_one_list_until_the_last_leaves():
    processes, orders = Processes(), list(itertools.permutations("abc"))
    for order in orders:
        presence = Presence()
        for id in order:
            presence.replica_connected(id, ReplicaCard(id=id, address=f"{id}:1"))
            processes.heard(order, "engine", presence.state)
    assert [card.id for card in processes.announcements()] == ["a", "b", "c"]
    for order in orders:
        assert processes.replicas_of(order) == {"a", "b", "c"}
        processes.gone(order)
    assert not list(processes.announcements())
