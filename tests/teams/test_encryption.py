"""Hidden reasoning and compaction items are encrypted for the team that asked."""

import base64
import json

from hypothesis import given
from hypothesis import strategies as st

from data_plane.access.encryption import PREFIX, Cipher, Keyring
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings, TeamSettings
from tests.facade.translating import chat_engine, chat_of

KEYS = ("name=ann,team=red,key=ann", "name=bob,team=red,key=bob", "name=eve,key=eve")
TEAMS = {"api_key": KEYS, "team": (TeamSettings("red"),), "admin_secret": "admin"}
TEXT = "The plan is to sell umbrellas."


def cipher(key="ann", **settings):
    """Each call stands for a request to a newly started process."""
    settings = AccessSettings(**TEAMS | settings)
    return Cipher(Keyring(settings), Access(settings).client(key))


def test_a_token_opens_for_its_team_on_any_machine_and_for_no_other(tmp_path):
    token = cipher().encrypt(TEXT)
    assert b"umbrellas" not in base64.b64decode(token.removeprefix(PREFIX))
    assert token != cipher().encrypt(TEXT)
    elsewhere = str(tmp_path / "other machine")
    assert cipher("bob", state_dir=elsewhere).decrypt(token) == TEXT
    assert cipher("eve").decrypt(token) is None
    assert cipher(admin_secret="other", state_dir=f"{elsewhere} 2").decrypt(token) is None


def test_any_change_to_a_token_is_detected():
    own = cipher()
    data = base64.b64decode(own.encrypt(TEXT).removeprefix(PREFIX))
    for at in range(len(data)):
        for changed in data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]:
            assert own.decrypt(PREFIX + base64.b64encode(changed).decode()) is None


def test_any_text_survives_and_any_other_token_is_only_unreadable():
    own = cipher()

    @given(st.text())
    def check(text):
        assert own.decrypt(own.encrypt(text)) == text
        assert own.decrypt(PREFIX + text) is None

    check()


def test_a_token_outlives_a_new_admin_secret_and_the_first_api_keys():
    keyless = {"api_key": (), "team": (), "admin_secret": ""}
    early, later = cipher(**keyless).encrypt(TEXT), cipher().encrypt(TEXT)
    assert cipher(**keyless).decrypt(early) == TEXT
    assert [cipher(admin_secret="new").decrypt(token) for token in (early, later)] == [TEXT] * 2


def test_secrets_can_be_rotated_without_a_state_folder(tmp_path):
    (unusable := tmp_path / "file").touch()

    def stateless(*secrets):
        return cipher(admin_secret="new", encryption_secret=secrets, state_dir=str(unusable))

    old = cipher(state_dir=str(unusable)).encrypt(TEXT)
    assert stateless().decrypt(old) is None
    assert (
        stateless("admin", "next").decrypt(old) == stateless("next", "admin").decrypt(old) == TEXT
    )
    assert stateless("admin", "next").decrypt(stateless("next", "admin").encrypt(TEXT)) == TEXT


USER = {"role": "user", "content": "Hi"}


async def post(site, key, path, **body):
    return await site.call("POST", f"/v1/{path}", json=body, headers={"x-api-key": key})


async def send_back(site, engine, key, reasoning, signature, compaction):
    """For each token, the prompt that the engine got as JSON, or else the error's message."""
    thinking = {"type": "thinking", "thinking": "", "signature": signature}
    answer = {"role": "assistant", "content": [thinking, {"type": "text", "text": "Yes"}]}
    seen = []
    for path, body in (
        (
            "responses",
            {"input": [USER, {"type": "reasoning", "encrypted_content": reasoning}, USER]},
        ),
        ("messages", {"messages": [USER, answer, USER]}),
        ("responses", {"input": [{"type": "compaction", "encrypted_content": compaction}, USER]}),
    ):
        status, reply = await post(site, key, path, **body)
        messages = json.dumps(chat_of(engine)["messages"], ensure_ascii=False)
        seen.append(messages if status == 200 else f"{status}: {reply['error']['message']}")
    return seen


async def test_another_router_opens_a_teams_items_for_that_team_only(start_site, tmp_path):
    first = await start_site(**TEAMS)

    async def thinks(attempt):
        await attempt.send_reasoning(TEXT)
        await attempt.send("So far, so good.")

    await chat_engine(first, thinks)
    _, response = await post(
        first, "ann", "responses", input="Hi", include=["reasoning.encrypted_content"]
    )
    omitted = {"type": "adaptive", "display": "omitted"}
    _, message = await post(first, "ann", "messages", messages=[USER], thinking=omitted)
    _, compacted = await post(first, "ann", "responses/compact", input="Hi")
    tokens = (
        response["output"][0]["encrypted_content"],
        message["content"][0]["signature"],
        compacted["output"][0]["encrypted_content"],
    )
    assert all(token.startswith(PREFIX) for token in tokens)

    second = await start_site(**TEAMS, state_dir=str(tmp_path / "other machine"))
    engine = await chat_engine(second)
    reasoning, thinking, summary = await send_back(second, engine, "bob", *tokens)
    assert TEXT in reasoning and TEXT in thinking and "So far, so good." in summary
    reasoning, thinking, summary = await send_back(second, engine, "eve", *tokens)
    assert all(each.startswith("[") and TEXT not in each for each in (reasoning, thinking))
    assert summary.startswith("400: input[0].encrypted_content cannot be decrypted")


async def test_items_that_release_0_2_0_wrote_still_open(start_site):
    site = await start_site(**TEAMS)
    reasoning = "tokenplane:VGhlIHBsYW4gaXMgdG8gc2VsbCB1bWJyZWxsYXMu"
    packed = json.dumps({"system": "Be brief.", "summary": TEXT}).encode()
    tokens = reasoning, reasoning, f"tokenplane:{base64.b64encode(packed).decode()}"
    for prompt in await send_back(site, await chat_engine(site), "eve", *tokens):
        assert TEXT in prompt
