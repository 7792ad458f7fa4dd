"""The timeout that the OpenAI and Anthropic SDKs announce in a header."""

import anthropic
import pytest

from tests.facade.engines import Scripted
from tests.facade.wire import ASK, CHAT


def deadline_of(engine):
    request = engine.attempts[-1].request
    return request.timeout.ToMilliseconds() / 1000 if request.HasField("timeout") else None


async def test_an_sdks_timeout_is_the_deadline_of_a_unary_request_but_not_of_a_stream(site):
    engine = await site.add(Scripted())
    await site.openai.chat.completions.create(**ASK, timeout=20)
    assert 20 < deadline_of(engine) <= 21
    async for _ in await site.openai.chat.completions.create(**ASK, timeout=20, stream=True):
        pass
    assert deadline_of(engine) is None
    url = str(site.openai.base_url).removesuffix("v1/")
    async with anthropic.AsyncAnthropic(base_url=url, api_key="x", timeout=40) as client:
        await client.messages.create(**ASK, max_tokens=9)
    assert 40 < deadline_of(engine) <= 41


@pytest.mark.parametrize(
    ("headers", "deadline"),
    [
        ({"x-stainless-timeout": "600"}, 601),
        ({"x-stainless-timeout": "600", "x-request-timeout": "50"}, 50),
        ({"x-stainless-timeout": "NOT_GIVEN", "x-stainless-read-timeout": "nan"}, None),
        ({"x-stainless-timeout": "0", "x-stainless-read-timeout": "1e300"}, None),
    ],
)
async def test_an_explicit_deadline_wins_and_a_value_that_is_no_timeout_is_ignored(
    site, headers, deadline
):
    engine = await site.add(Scripted())
    async with site.http.post(CHAT, json=ASK, headers=headers) as reply:
        assert reply.status == 200
    assert deadline_of(engine) == (deadline and pytest.approx(deadline, abs=0.9))
