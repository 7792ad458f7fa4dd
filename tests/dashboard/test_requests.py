"""The dashboard's figures, and the links from them to single requests."""

import asyncio
import re

from playwright.async_api import expect

from control_plane.observe.rates import Slice
from data_plane.contract.failure import Failure
from tests.dashboard.browser import MARKUP, PHONE, opened, row_of
from tests.harness.scripted import Asked, Scripted, chat, greet, raising
from tests.harness.waiting import until
from tokenplane.v1.error_pb2 import REASON_INVALID_REQUEST

MODEL = "RedHatAI/Meta-Llama-3.1-70B-Instruct-quantized.w8a8"
ENGINES = [f"vllm-llama-70b-7d9f8c6b5-x1{number}" for number in range(2)]
# The elements that are cut off, either by their own box or by a table that scrolls sideways.
CUT_OFF = """() => [...document.querySelectorAll("html, .scroll, td > span")]
    .filter((x) => x.scrollWidth > x.clientWidth).map((x) => x.textContent.slice(0, 60))"""


async def test_figures_link_to_their_requests_and_long_names_stay_whole(fleet):
    async def slowly(attempt):
        await asyncio.sleep(1.1)
        await greet(attempt)

    engines = [Scripted(model=MODEL) for _ in ENGINES]
    for name, engine in zip(ENGINES, engines, strict=True):
        await fleet.add(engine, name=name)
    await until(lambda: fleet.plane.catalog.is_settled)
    for id, model, script in (
        ("slow", MODEL, slowly),
        (MARKUP, MODEL, raising(Failure(REASON_INVALID_REQUEST, "no"))),
        ("unknown", "gone", greet),
    ):
        engines[0].script = engines[1].script = script
        request = chat(model=model)
        request.request_id = id
        await Asked(fleet.server.inference, request)

    async with opened(fleet.url, size={"width": 1280, "height": 800}) as page:
        problems, listed = page.locator("#problems li"), page.locator("#requests li")
        await expect(problems).to_contain_text(["1 request for gone got 404", "1 request to Red"])
        await expect(listed).to_contain_text(["unknown_model", "invalid_request", "TTFT"])

        await problems.last.get_by_role("link").click()
        await expect(listed).to_have_text([re.compile("invalid_request")])
        await listed.get_by_role("link").click()
        await expect(page.get_by_label("Request id")).to_have_value(MARKUP)
        await expect(page.locator("#timeline")).to_contain_text("sent 0 deltas")

        await page.get_by_role("link", name="p95").click()
        await expect(listed).to_have_text([re.compile("TTFT .* ok")])
        await listed.get_by_role("link").click()
        await page.reload()
        await expect(page.locator("#timeline")).to_contain_text("1 output token")
        await expect(page.locator("#timeline")).to_be_in_viewport()

        # 100 tokens a second for the last two minutes of an hour are 40 over five minutes.
        rates = fleet.server.history.rates
        frozen = rates._wall() // 10 * 10 + 10
        rates._wall, rates.began = lambda: frozen, frozen - 3600
        rates.by_model[MODEL].clear()
        for start in range(int(frozen) - 120, int(frozen), 10):
            rates.by_model[MODEL].append(Slice(start))
            rates.by_model[MODEL][-1].output_tokens = 1000
        await expect(page.locator("#period")).to_contain_text("the last 5 minutes")
        for span, since in (("1 hour", "60 min ago"), ("15 minutes", "15 min ago")):
            await page.get_by_label("Plotted time").select_option(label=span)
            await expect(page.locator("#tokens .since")).to_have_text(since)
            await expect(page.locator("#tokens output")).to_have_text("40")
        await expect(row_of(page, MODEL, "models").locator("td").last).to_have_text("40")

        assert await page.evaluate(CUT_OFF) == []
        await page.set_viewport_size(PHONE)
        assert await page.evaluate(CUT_OFF) == []
