"""The dashboard's view of the fleet, and its commands."""

import pytest
from playwright.async_api import expect

from tests.dashboard.browser import PHONE, opened, row_of, say
from tests.harness.fleet import Fleet
from tests.harness.scripted import Asked, Scripted, chat, hang

MODELS = ["coder"] * 2 + ["chat"] * 30 + ["small"] * 8


async def test_forty_engines_of_two_replicas_on_a_desk_and_a_phone(fleet, tmp_path):
    async with Fleet() as second, opened(fleet.url) as page:
        await expect(page.get_by_text("No engine is attached")).to_be_visible()
        for number, model in enumerate(MODELS, 1):
            engine, replicas = Scripted(hang, model, capacity=2), (fleet.address, second.address)
            await fleet.add(engine, name=f"gpu-{number}", control_plane=replicas)
        await expect(page.locator("#summary")).to_contain_text("40 of 40 engines ready")
        for _ in range(10):
            Asked(second.server.inference, chat(model="coder"))
        await expect(page.locator("#summary")).to_contain_text("4 running · 6 waiting · 2 replicas")
        problem = "coder has 6 requests waiting for a free engine"
        await expect(page.locator("#problems li")).to_have_text([problem])
        await expect(row_of(page, "coder", "models")).to_contain_text("for a free engine")
        await expect(row_of(page, "anonymous", "teams").locator("td").nth(2)).to_have_text("6")
        await page.screenshot(path=tmp_path / "desktop.png", full_page=True)

        names = page.locator("#engines td.name span")
        await expect(names).to_have_text([f"gpu-{number}" for number in range(1, 41)])
        await page.get_by_role("button", name="Name").click()
        await expect(names.first).to_have_text("gpu-40")
        await page.get_by_role("button", name="Load").click()
        await expect(names.first).to_have_text("gpu-1")
        await names.last.scroll_into_view_if_needed()
        await expect(page.get_by_role("button", name="Load")).to_be_in_viewport()

        await page.route("**/*:drain", lambda route: route.abort())
        await row_of(page, "gpu-40").get_by_role("button").click()
        await page.locator("#drain-confirm").click()
        await expect(page.locator("#command-error")).to_contain_text("Cannot drain gpu-40")
        await expect(page.locator("#command-error")).to_be_in_viewport()

        await page.set_viewport_size(PHONE)
        await page.get_by_role("link", name="Engines").click()
        await page.get_by_label("Filter engines").fill(" coder ")
        await expect(names).to_have_count(2)
        for part in (".name", ".load", "button"):
            await expect(row_of(page, "gpu-1").locator(part)).to_be_in_viewport(ratio=0.99)
        assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        await page.get_by_role("link", name="Chat").click()
        await expect(page.get_by_label("Message")).to_be_in_viewport()
        await expect(page.locator("#command-error")).to_be_hidden()
        await page.screenshot(path=tmp_path / "phone.png", full_page=True)


async def test_a_drain_is_explained_and_its_buttons_stay_put(fleet):
    leaving = await fleet.add(Scripted(model="other"), name="a")
    await fleet.add(Scripted(hang), name="b")
    asked = Asked(fleet.server.inference, chat(model="m"))
    async with opened(fleet.url) as page:
        row = row_of(page, "b")
        await row.get_by_role("button").hover()
        place = await row.get_by_role("button").bounding_box()
        leaving.stop()
        await expect(row_of(page, "a").get_by_role("button")).to_be_disabled()
        assert await row.get_by_role("button").bounding_box() == pytest.approx(place, abs=1)

        await row.get_by_role("button", name="Drain").dblclick()
        await expect(page.locator("#drain-effect")).to_contain_text("finishes its 1 request")
        await expect(page.locator("#drain-warning")).to_contain_text("last ready engine of m")
        await page.get_by_label("Reason", exact=True).fill("new driver")
        await page.locator("#drain-confirm").dblclick()
        await expect(row.locator(".state > *")).to_have_text(["draining", "new driver"])
        asked.call.cancel()
        await expect(row.locator(".state span")).to_have_text("drained")
        await row.get_by_role("button", name="Resume").dblclick()
        await expect(row.locator(".state span")).to_have_text("ready")
        await expect(page.locator("#drain")).to_be_hidden()


async def test_more_tabs_than_a_browser_has_connections(fleet):
    await fleet.add(Scripted(), name="a")
    async with opened(fleet.url) as page:
        for _ in range(6):
            tab = await page.context.new_page()
            await tab.goto(page.url)
            await expect(tab.locator("#connection")).to_have_text("live")
        await expect(await say(tab, "Hello")).to_contain_text("answered by a")
        await row_of(tab, "a").get_by_role("button", name="Drain").click()
        await tab.locator("#drain-confirm").click()
        await expect(row_of(tab, "a").locator(".state span")).to_have_text("drained")
