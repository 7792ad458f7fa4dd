"""What the facade does for Codex, Claude Code and OpenCode, apart from translating their bodies."""

import aiohttp
import pytest

from tests.facade.translating import chat_engine

MESSAGES = {"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
CODEX = "/v1/responses", {"input": "Hi", "prompt_cache_key": "in the body"}
CLAUDE_CODE = "/v1/messages", MESSAGES | {"metadata": {"user_id": "in the body"}}
OPENCODE = "/v1/chat/completions", MESSAGES


@pytest.mark.parametrize(
    ("call", "headers", "session"),
    [
        (CODEX, {"session-id": "s", "thread-id": "sub-agent"}, "s"),
        (CLAUDE_CODE, {"X-Claude-Code-Session-Id": "s"}, "s"),
        (OPENCODE, {"x-session-id": "s"}, "s"),
        (CODEX, {"session-id": "s", "x-session-id": "explicit"}, "explicit"),
        (CODEX, {"session-id": ""}, "in the body"),
        (CLAUDE_CODE, {}, "in the body"),
    ],
)
async def test_an_agents_session_id_is_the_session_key(site, call, headers, session):
    engine, (path, body) = await chat_engine(site), call
    status, _ = await site.call("POST", path, json=body | {"model": "default"}, headers=headers)
    assert (status, engine.attempts[-1].request.session) == (200, session)


async def test_a_websocket_handshake_gets_the_status_on_which_codex_falls_back(site):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
        await site.http.ws_connect("/v1/responses")
    assert refused.value.status == 426
    async with site.http.get("/v1/responses") as plain:
        assert (plain.status, plain.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("call", "model", "hint"),
    [
        (CLAUDE_CODE, "claude-opus-5-5", "set ANTHROPIC_MODEL"),
        (CODEX, "gpt-5.5", "`tokenplane connect codex`"),
        (CODEX, "gpt-oss-120b", None),
    ],
)
async def test_a_vendors_model_name_gets_an_error_that_says_what_to_set(site, call, model, hint):
    await chat_engine(site)
    path, body = call
    status, reply = await site.call("POST", path, json=body | {"model": model})
    message = reply["error"]["message"]
    assert status == 404 and "the fleet has: org/model" in message
    assert hint in message if hint else message.endswith("org/model")


@pytest.mark.parametrize(("client", "omits"), [("opencode/1.0", True), ("OpenAI/Python", False)])
async def test_only_opencodes_chats_may_lose_images_that_the_model_refuses(site, client, omits):
    engine, (path, body) = await chat_engine(site), OPENCODE
    await site.call("POST", path, json=body, headers={"user-agent": client})
    assert engine.attempts[-1].request.omit_unsupported_images == omits


async def test_claude_code_gets_an_unknown_model_as_400_since_it_hides_the_message_of_a_404(site):
    await chat_engine(site)
    (path, body), headers = CLAUDE_CODE, {"x-claude-code-session-id": "s"}
    status, reply = await site.call("POST", path, json=body | {"model": "x"}, headers=headers)
    assert status == 400 and reply["error"]["message"].endswith("the fleet has: org/model")
