"""The dashboard's chat box."""

import asyncio
import re

from playwright.async_api import expect

from data_plane.simulated.text import answer_text
from tests.dashboard.browser import MARKUP, opened, row_of, say
from tests.harness.fleet import Fleet
from tests.harness.scripted import Scripted, counted, counting, greet, hang
from tests.harness.waiting import until
from tests.ops.served import ADMIN_SECRET, CLIENT_KEY, Served


async def test_a_kill_in_mid_answer_shows_everywhere(fleet):
    dying = await fleet.add(first := Scripted(counting(stop_at=5)), name="first")
    async with opened(fleet.url) as page:
        await expect(page.locator("#problems")).to_contain_text("Nothing is wrong")
        answer = await say(page, "Count")
        await expect(answer.locator("p")).to_have_text(counted(5))
        await fleet.add(Scripted(counting()), name="second")
        dying.task.cancel()
        await expect(answer.locator("small")).to_contain_text("answered by first, then by second")
        await expect(answer.locator("p")).to_have_text(counted())
        await expect(page.locator("#summary")).to_contain_text("1 of 1 engine ready · 1 lost")
        await expect(page.locator("#problems")).to_contain_text("first was lost at")
        await expect(row_of(page, "first").locator(".state span")).to_have_text("lost")
        await expect(page.locator("#events")).to_contain_text("resumed 1 answer of first")

        await page.get_by_label("Request id").fill(first.attempts[0].request.request_id)
        await page.get_by_role("button", name="Look up").click()
        await expect(page.locator("#timeline li")).to_contain_text(
            ["asked", "engine_lost", "second"]
        )

        await page.reload()
        await expect(page.locator("#events")).to_contain_text("first was lost with 1 request")
        await expect(page.locator("#rate output")).to_have_text(re.compile("[1-9]"))
        await expect(page.locator("#latency .line")).to_have_attribute("d", re.compile("."))


async def test_the_conversation_stays_as_it_is_on_the_screen(fleet):
    more = asyncio.Event()

    async def at_length(attempt):
        await attempt.send_reasoning("Let me think.")
        await attempt.send("line\n" * 100)
        await more.wait()
        await attempt.send("more")
        await asyncio.Future()

    async def cut_off(attempt):
        await attempt.send("And th")
        attempt.finish("length")

    host = await fleet.add(engine := Scripted(at_length, model="a"), name="a")
    await fleet.add(other := Scripted(model="b"), name="b")
    async with opened(fleet.url) as page:
        await page.get_by_label("Chat model").select_option("a")
        answer, messages = await say(page, "Go"), page.locator("#messages")
        await expect(answer.locator("details")).to_contain_text("Let me think.")
        await expect(answer.locator("p")).to_contain_text("line")
        assert await messages.evaluate("list => list.scrollTop") > 0
        await messages.evaluate("list => list.scrollTop = 0")
        more.set()
        await expect(answer.locator("p")).to_contain_text("more")
        assert await messages.evaluate("list => list.scrollTop") == 0
        await page.get_by_role("button", name="Stop").click()
        await expect(answer.locator("small")).to_contain_text("stopped")

        engine.script = cut_off
        await expect(await say(page, "Go on")).to_contain_text("truncated at the token limit")
        sent = [message.content for message in engine.attempts[-1].request.chat.messages]
        assert sent == ["Go", "line\n" * 100 + "more", "Go on"]

        host.stop()
        await expect(page.locator("#chat-notice")).to_contain_text("a has no engine now")
        await expect(page.get_by_label("Chat model")).to_have_value("a")
        assert not other.attempts


async def test_a_link_with_the_admin_secret_unlocks_the_page(processes):
    served = Served(processes)
    served.simulated("only")
    await served.has("only")
    async with opened(served.url, f"/dashboard#admin-secret={ADMIN_SECRET}") as page:
        await expect(row_of(page, "only")).to_be_visible()
        assert page.url == f"{served.url}/dashboard"


async def test_each_secret_opens_its_part_and_names_stay_text(processes):
    served = Served(processes)
    served.simulated(MARKUP, "--model", "<i>model</i>")
    served.simulated("other", "--model", "another")
    await served.has(MARKUP, "other")
    async with opened(served.url) as page:
        await expect(page.get_by_label("Admin secret")).to_be_visible()
        await page.get_by_label("API key").fill(CLIENT_KEY)
        await page.get_by_label("API key").blur()
        await page.get_by_label("Chat model").select_option("<i>model</i>")
        answer = await say(page, MARKUP)
        await expect(answer.locator("small")).to_contain_text(f"<i>model</i> · began on {MARKUP}")
        await expect(answer.locator("small")).to_contain_text("16 tokens")
        assert await answer.locator("p").text_content() == answer_text(MARKUP, 16)

        secret = page.get_by_label("Admin secret")
        await secret.fill("wrong")
        await secret.press("Enter")
        await expect(page.locator("#trouble")).to_have_text("That is not the admin secret.")
        await secret.fill(ADMIN_SECRET)
        await secret.press("Enter")
        await expect(secret).to_be_hidden()
        await row_of(page, MARKUP).get_by_role("button", name="Drain").click()
        await page.locator("#drain-confirm").click()
        await expect(page.locator("#events")).to_contain_text(f"{MARKUP} was drained")
        assert await page.locator("main img, main b, main i").count() == 0
        reply = await page.request.get(page.url)
        assert "default-src 'none'" in reply.headers["content-security-policy"]

        served.process.kill()
        await expect(page.locator("#trouble")).to_contain_text("does not answer")
        served.start()
        await expect(page.locator("#connection")).to_have_text("live")


async def test_the_chat_uses_the_default_model_and_a_stop_leaves_no_empty_turn():
    async with Fleet(default_model="b") as fleet, opened(await fleet.facade()) as page:
        await fleet.add(Scripted(model="a"))
        await fleet.add(engine := Scripted(hang, model="b"))
        await expect(page.get_by_label("Chat model").locator("option")).to_have_text(["a", "b"])
        await page.get_by_label("Message").fill("First")
        await page.get_by_role("button", name="Send").dblclick()
        await until(lambda: engine.running)
        await page.get_by_role("button", name="Stop").click()
        await expect(page.locator("#messages li")).to_have_count(0)
        await expect(page.get_by_label("Message")).to_have_value("First")

        engine.script = greet
        await expect(await say(page, "Second")).to_contain_text("hello")
        assert [x.content for x in engine.attempts[-1].request.chat.messages] == ["Second"]
