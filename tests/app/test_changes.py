"""Settings and upstreams that were changed by RPC, across kill -9 and edits of the config file."""

import aiohttp

from tests.harness.waiting import until
from tests.teams.rig import publish


async def test_changes_outlast_kill_9_until_the_file_contradicts_them(
    router, http_engine, tmp_path
):
    listed, added, config = await http_engine(), await http_engine(), tmp_path / "config.toml"

    def write(max_retries, **upstreams):
        tables = [f'[[upstream]]\nname = "{x}"\nurl = "{y.url}"' for x, y in upstreams.items()]
        publish(config, "\n".join([f"max_retries = {max_retries}", *tables]))

    async def start():
        await router.start("serve", "--config", config, "--allow-register", "127.0.0.1/32")

    async def restart():
        router.process.kill()
        await router.process.exited()
        await start()

    async def is_in_effect(max_retries, max_queue, *upstreams):
        settings = (await router.http("/api/v1/config")).json["settings"]
        states = {x: y for x, y in (await router.states()).items() if y == "ready"}
        found = int(settings["max_retries"]), int(settings["max_queue"]), *sorted(states)
        return found == (max_retries, max_queue, *upstreams)

    write(1, listed=listed)
    await start()
    url, settings = f"http://127.0.0.1:{router.port}", {"max_retries": "7", "max-queue": "9"}
    async with aiohttp.request("PATCH", f"{url}/api/v1/config", json={"settings": settings}) as got:
        assert got.status == 200
    await router.http("/api/v1/upstreams:add", {"url": added.url, "name": "new", "key": "sesame"})
    await router.http("/api/v1/upstreams:remove", {"url": "listed"})
    await restart()
    await until(lambda: is_in_effect(7, 9, "new"))
    assert (await router.chat()).engine == "new"
    assert added.requests[-1][1]["authorization"] == "Bearer sesame"

    # The file now has another value, and the added URL under another name.
    write(2, listed=listed, renamed=added)
    await until(lambda: is_in_effect(2, 9, "renamed"))
    status = " ".join((await router.cli("status")).stdout.split())
    assert "(max_retries was set to 7) was undone" in status
    assert f"{added.url} is already an upstream, named 'renamed'" in status
    assert "max_queue was set to 9" in status and "the upstream listed was removed" in status
    assert "sesame" not in status

    write(1, listed=listed)
    await restart()
    await until(lambda: is_in_effect(1, 9))
