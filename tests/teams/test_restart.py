"""Usage and limits of a real `serve` with its default store, across kill -9."""

from tests.app.rig import Router
from tests.harness.scripted import Scripted
from tests.harness.waiting import until

CONFIG = """
admin_secret = "admin"

[[team]]
name = "search"
per_key_tokens_per_month = 2

[[api_key]]
name = "ann-laptop"
team = "search"
key = "ann"

[[api_key]]
name = "bob-laptop"
team = "search"
key = "bob"

[[api_key]]
name = "cyd-laptop"
team = "search"
key = "cyd"
"""


async def test_usage_and_a_spent_quota_survive_kill_9(processes, tmp_path):
    (config := tmp_path / "tokenplane.toml").write_text(CONFIG)
    flags = "--config", config, "--state-dir", tmp_path / "state", "--insecure"
    router = Router(processes)
    router.secret = "admin"

    def is_written(name):
        files = (x for x in (tmp_path / "state").rglob("*") if x.is_file())
        return any(name in each.read_bytes() for each in files)

    await router.start("serve", *flags)
    try:
        await router.add("a", Scripted())
        assert (await router.chat(secret="ann")).status == 200
        metrics = (await router.http("/metrics")).body
        assert 'team="search"' in metrics and "laptop" not in metrics
        await until(lambda: is_written(b'"ann-laptop"'))
        await router.chat(secret="cyd")  # Once its write has begun, the earlier one is committed.
        await until(lambda: is_written(b'"cyd-laptop"'))
        router.process.kill()
        await router.process.exited()
        await router.start("serve", *flags)
        refused = await router.chat(secret="ann")
        assert refused.status == 429 and "(tokens_per_month)" in refused.body
        assert (await router.chat(secret="bob")).status == 200
        result = await router.cli("usage", "--by-key", "--csv", "--admin-secret", "admin")
    finally:
        await router.close()
    lines = result.stdout.splitlines()[:3]
    assert result.stderr == ""
    assert [line.split(",")[:2] + line.split(",")[3:] for line in lines] == [
        ["team", "key", "requests", "prompt_tokens", "cached_tokens", "output_tokens"],
        ["search", "ann-laptop", "1", "1", "0", "1"],
        ["search", "bob-laptop", "1", "1", "0", "1"],
    ]
