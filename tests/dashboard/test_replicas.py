"""The dashboard across restarts of replicas that share a real Valkey."""

import json
import re

from playwright.async_api import expect

from tests.dashboard.browser import opened, row_of
from tests.harness.waiting import until
from tests.ops.served import ADMIN_SECRET, SECRETS, Served, chat
from tests.teams.rig import Valkey

CONFIG = """
[[team]]
name = "search"
tokens_per_day = 3000

[[api_key]]
name = "ann"
key = "key-of-ann"
team = "search"
"""


async def test_usage_outlasts_restarts_and_the_other_figures_are_marked_partial(processes):
    valkey = await Valkey(processes).start()
    (config := processes.folder / "router.toml").write_text(CONFIG)
    env = {name: value for name, value in SECRETS.items() if name != "TOKENPLANE_API_KEY"}
    flags = ("--config", config, "--store", valkey.url)
    first, second = (Served(processes, *flags, env=env) for _ in range(2))
    first.simulated("e", "--control-plane", second.address, "--step-time", 0)
    used = 0
    for replica in (first, second):
        await replica.has("e")
        body = chat(max_tokens=800)
        answer = await replica.text("/v1/chat/completions", body, secret="key-of-ann")
        used += json.loads(answer)["usage"]["total_tokens"]
    await first.rest("engines/e:drain", {})

    async with opened(first.url, f"/dashboard#admin-secret={ADMIN_SECRET}") as page:
        today = row_of(page, "search", "teams").locator("[data-label=Tokens] > *")
        events = page.locator("#events li span")
        await expect(today).to_have_text([f"{used:,}", "of 3,000"])

        async def is_stored():
            async with first.open("/api/v1/usage", headers={"x-scope": "replica"}) as reply:
                return sum(int(row["requests"]) for row in (await reply.json())["usage"]) == 2

        await until(is_stored)
        second.process.kill()
        await expect(events.first).to_have_text(f"replica {second.address} stopped answering")
        await expect(page.locator("#partial")).to_contain_text(f"because replica {second.address}")
        await expect(today.first).to_have_text(f"{used:,}")

        second.start()
        await second.has("e")
        first.process.terminate()
        await expect(page.locator("#connection")).to_have_text("offline")
        await first.process.exited()
        first.start()
        await expect(events.first).to_have_text(f"replica {first.address} started")
        await expect(page.locator("#summary")).to_contain_text("2 replicas")
        await expect(row_of(page, "e").locator(".state span")).to_have_text("drained")
        await expect(events.filter(has_text=re.compile("^e "))).to_have_count(0)
        await expect(page.locator("#partial")).to_be_visible()
        await expect(today).to_have_text([f"{used:,}", "of 3,000"])
        await page.get_by_role("link", name="Usage").click()
        await expect(row_of(page, "ann", "usage").locator("td").last).to_have_text(f"{used:,}")
