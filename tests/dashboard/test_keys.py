"""Managing API keys in the dashboard, and the usage of each."""

from playwright.async_api import expect

from tests.dashboard.browser import opened, row_of
from tests.harness.fleet import Fleet
from tests.harness.scripted import Asked, Scripted

NAME = "<b>ann & bo?#%"


async def test_a_key_is_created_used_expired_and_revoked():
    async with (
        Fleet(admin_secret="admin", engine_secret="engine") as fleet,
        opened(await fleet.facade(), "/dashboard#admin-secret=admin") as page,
    ):
        await fleet.add(Scripted())

        async def create():
            await page.get_by_role("button", name="New key").click()
            await page.get_by_label("Name", exact=True).fill(NAME)
            await page.get_by_label("Tokens a day").fill("5000")
            await page.get_by_role("button", name="Create", exact=True).dblclick()

        async def outcome():
            return (await Asked(fleet.server.inference, api_key=key)).outcome

        await create()
        await expect(page.locator("#created")).to_be_visible()
        await page.keyboard.press("Escape")
        key = await page.locator("#created-key").inner_text()
        await page.get_by_role("button", name="Done").click()
        await expect(page.locator("#created-key")).to_be_empty()
        row = row_of(page, NAME, "keys")
        await expect(row).to_contain_text("5,000 tokens a day")
        assert key not in await page.content()
        assert await outcome() == "ok"

        await create()
        await expect(page.locator("#create-error")).to_contain_text("already")
        await page.locator("#create .cancel").click()

        await page.get_by_label("Usage period").scroll_into_view_if_needed()
        await page.get_by_label("Usage period").select_option("7")
        used = row_of(page, NAME, "usage").locator("td > span")
        await expect(used).to_have_text([NAME, "1", "1", "1", "0", "2"])

        for time, state, expected in (
            ("", "expired", "unauthenticated"),
            ("2999-01-01T00:00", "active", "ok"),
        ):
            await row.get_by_role("button", name="Expire").click()
            await page.locator("#expire-time").fill(time)
            await page.locator("#expire-confirm").click()
            await expect(row).to_contain_text(state)
            assert await outcome() == expected

        await row.get_by_role("button", name="Revoke").click()
        await page.locator("#revoke-confirm").click()
        await expect(page.locator("#events")).to_contain_text("was revoked")
        await expect(page.locator("#keys-note")).to_contain_text("No key has been issued")
        assert await outcome() == "unauthenticated"
