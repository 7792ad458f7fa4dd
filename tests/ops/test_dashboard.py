"""The dashboard in real Chromium."""

import contextlib
import re

from playwright.async_api import async_playwright, expect

from data_plane.simulated.text import answer_text
from tests.harness.processes import program
from tests.harness.waiting import PATIENCE
from tests.ops.served import ADMIN_SECRET, CLIENT_KEY, Served

MARKUP = "<img src=x onerror=alert(1)>/<b>bold</b> & #?%"
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.asynccontextmanager
async def dashboard(served):
    """The open page. It may ask no other host, and break no rule of its own policy."""
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program("chromium"), args=NO_NETWORK
        )
        page = await browser.new_page(viewport={"width": 1440, "height": 800})
        asked, errors = [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        await served.has()
        reply = await page.goto(f"{served.url}/dashboard")
        assert "default-src 'none'" in reply.headers["content-security-policy"]
        yield page
        await browser.close()
    assert not errors
    assert all(url.startswith(served.url) for url in asked)


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")
    return page.locator("#messages li").last


async def test_it_follows_and_steers_the_fleet(processes):
    served = Served(processes, env={})
    async with dashboard(served) as page:
        await expect(page.get_by_text("No engine is attached")).to_be_visible()
        engine = served.simulated(MARKUP, "--model", "<i>model</i>", "--capacity", 4)
        row = page.locator("#engines tr")
        await expect(row.locator(".name")).to_have_text(MARKUP)
        await expect(row.locator(".models")).to_have_text("<i>model</i>")
        await expect(page.locator("#ready")).to_have_text("1 of 1")

        answer = await say(page, MARKUP)
        await expect(answer.locator("small")).to_contain_text("16 tokens")
        await expect(answer.locator("small")).to_contain_text(f"answered by {MARKUP}")
        assert await answer.locator("p").text_content() == answer_text(MARKUP, 16)
        assert await page.locator("main img, main b, main i").count() == 0
        await expect(page.locator("#requests")).to_have_text("1")
        await expect(page.locator("#latency .line")).to_have_attribute("d", re.compile(r"^M\d"))

        await row.get_by_role("button", name="Drain").click()
        await expect(row.locator(".state")).to_have_text("drained")
        assert (await served.engines())[MARKUP]["state"] == "drained"
        answer = await say(page, "Anyone there?")
        await expect(page.locator("#waiting")).to_have_text("1")
        await page.get_by_role("button", name="Stop").click()
        await expect(answer.locator("small")).to_have_text("stopped")
        await expect(page.locator("#waiting")).to_have_text("0")
        await row.get_by_role("button", name="Resume").click()
        await expect(row.locator(".state")).to_have_text("ready")

        await page.get_by_label("Filter engines").fill("absent")
        await expect(page.get_by_text("No engine matches")).to_be_visible()
        await page.get_by_label("Filter engines").fill("")
        served.process.kill()
        await expect(page.locator("#trouble")).to_contain_text("does not answer")
        await row.get_by_role("button", name="Drain").click()
        await expect(page.locator("#command-error")).to_contain_text(f"Cannot drain {MARKUP}")
        engine.kill()
        served.start()
        await expect(page.locator("#connection")).to_have_text("live")
        await expect(row).to_have_count(0)


async def test_it_asks_for_each_secret_when_it_needs_it(processes):
    served = Served(processes)
    served.simulated("one")
    async with dashboard(served) as page:
        secret = page.get_by_label("Admin secret")
        await secret.fill("wrong")
        await secret.press("Enter")
        await expect(page.locator("#trouble")).to_have_text("That is not the admin secret.")
        await secret.fill(ADMIN_SECRET)
        await secret.press("Enter")
        await expect(page.locator("#engines .name")).to_have_text("one")
        await expect(secret).to_be_hidden()

        await expect(page.get_by_label("Client key")).to_be_hidden()
        await expect(await say(page, "Hello")).to_contain_text("no API key")
        await page.get_by_label("Client key").fill(CLIENT_KEY)
        await page.get_by_role("button", name="Send").click()
        await expect(page.locator("#messages li").last).to_contain_text("answered by one")
