from unittest.mock import Mock

from data_plane.facade.cork import Corked, Corks
from data_plane.runtime.budget import Budget
from data_plane.runtime.settings import ProcessSettings

MIB = 1 << 20


async def test_the_last_slow_client_stays_connected_wherever_its_bytes_wait():
    budget = Budget(ProcessSettings(max_buffered_bytes=4 * MIB))
    first, second = Mock(), Mock()
    older, newer = (Corked(each, Corks(budget)) for each in (first, second))
    older.note_unsent("socket", MIB)
    newer.note_unsent("socket", MIB)
    newer.note_unsent("reply", 3 * MIB)
    assert (first.abort.call_count, budget.used) == (1, 4 * MIB)

    # Output can still arrive for a client whose connection is closing.
    older.note_unsent("reply", MIB)
    assert (second.abort.call_count, budget.used) == (0, 4 * MIB)
    newer.note_unsent("socket", 0)
    newer.note_unsent("reply", 0)
    assert budget.used == 0
