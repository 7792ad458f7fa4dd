"""Hidden reasoning and compaction items are encrypted for the team that asked."""

import base64

from hypothesis import given
from hypothesis import strategies as st

from data_plane.access.encryption import PREFIX, Cipher, Keyring
from data_plane.access.keys import Access
from data_plane.access.settings import AccessSettings, TeamSettings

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


def test_a_token_outlives_a_new_admin_secret_and_the_first_client_keys():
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
