"""Real Chromium, in which a page may ask no other host and break no rule of its own policy."""

import contextlib

from playwright.async_api import async_playwright, expect

from tests.harness.processes import program
from tests.harness.waiting import PATIENCE

MARKUP = "<img src=x onerror=alert(1)>/<b>bold</b> & #?%"
DESKTOP, PHONE = {"width": 1440, "height": 900}, {"width": 390, "height": 844}
NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


@contextlib.asynccontextmanager
async def opened(url, path="/", size=DESKTOP):
    expect.set_options(timeout=PATIENCE * 1000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(
            executable_path=program("chromium"), args=NO_NETWORK
        )
        tabs = await browser.new_context(viewport=size)
        page, asked, errors = await tabs.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        await page.goto(url + path)
        yield page
        await browser.close()
    assert not errors
    assert all(each.startswith((url, "data:")) for each in asked)


async def say(page, text):
    """Gives the answer's bubble."""
    await expect(page.locator("#send")).to_have_text("Send")
    await page.get_by_label("Message").fill(text)
    await page.get_by_label("Message").press("Enter")
    return page.locator("#messages li").last


def row_of(page, name, table="engines"):
    return page.locator(f"#{table} tbody tr", has=page.get_by_text(name, exact=True))
