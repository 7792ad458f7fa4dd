"""A router's start and its background loops survive damaged rows and unexpected errors."""

import time

from control_plane.store.settings import SharingSettings
from control_plane.teams.calendar import DAY_SECONDS, name_of
from data_plane.runtime import background
from tests.harness.fleet import Fleet
from tests.harness.waiting import until


async def test_a_router_starts_with_rows_that_are_no_longer_text(open_store, tmp_path):
    store = await open_store(url := f"sqlite:{tmp_path}/store")
    today = name_of(int(time.time() // DAY_SECONDS))
    await store.table("key_usage").put({f"{today}/old/0": b'[["t\xffam","","key","k","","m"]]'})
    await store.table("changes").put({"setting/a/-": b'{"kind":"s\xfftting"}'})
    await store.close()
    async with Fleet(sharing=SharingSettings(url)) as fleet:
        assert not fleet.server.store.error


async def test_a_failing_loop_is_logged_and_restarted_and_stops_no_other(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(background, "RESTART_SECONDS", 0.01)
    calls = []

    def fail():
        calls.append(1)
        raise KeyError("a bug")

    async with Fleet(sharing=SharingSettings(f"sqlite:{tmp_path}/store")) as fleet:
        fleet.server._keys._storage._read = fail
        await until(lambda: len(calls) >= 3)
        assert caplog.text.count("a background task failed") == 1
        fleet.server.responses.add_tombstones({("team", "id"): 1.0})
        await until(fleet.server.store.table("response_deletions").keys)
