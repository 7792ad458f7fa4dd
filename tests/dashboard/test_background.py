"""The dashboard's view of batches and other background work."""

from playwright.async_api import expect

from tests.batches.rig import BatchFleet, Echo
from tests.dashboard.browser import opened, row_of


async def test_a_batch_shows_its_progress_and_its_share_of_the_fleet():
    async with BatchFleet() as fleet:
        await fleet.add(Echo(capacity=4))
        user = await fleet.user()
        batch = await user.submit(["a", "b", "c", "held"])
        async with opened(fleet.url) as page:
            row = row_of(page, batch.id, "batches")
            await expect(row.locator("[data-label=Done] > *")).to_have_text(["75%", "3 of 4"])
            await expect(row).to_contain_text("in progress")
            await expect(page.locator("#background")).to_contain_text("25% of the fleet's capacity")
            await user.sdk.batches.cancel(batch.id)
            await expect(page.locator("#batches-card")).to_be_hidden()
