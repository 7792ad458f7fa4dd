import json

import pytest

from control_plane.admission.prompt import digest_of
from tests.routing.rig import ask, text
from tokenplane.v1.request_pb2 import Request

SYSTEM = {"role": "system", "content": text(0, 512)}
QUESTION = text(1, 512)
TOOLS = [{"type": "function", "function": {"name": "f", "description": text(2, 200)}}]
MARK = {"cache_control": {"type": "ephemeral"}}


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def chat(*messages, model="m", **fields):
    return digest_of(Request(chat={"messages": messages, **fields}), model)


def test_a_later_turn_begins_with_the_hashes_of_the_earlier_one():
    first = chat(SYSTEM).hashes
    later = chat(SYSTEM, {"role": "user", "content": QUESTION}).hashes
    assert later[:4] == first[:4] and len(later) == 9


def test_hashes_are_the_same_in_every_process():
    assert digest_of(ask("a" * 600), "m").hashes == [6284770401907416259, 6576396523493836075]


@pytest.mark.parametrize(
    "other", [{"model": "adapter"}, {"cache_salt": "s"}, {"tools_json": compact(TOOLS)}]
)
def test_model_salt_and_tools_change_every_hash(other):
    assert not set(chat(SYSTEM).hashes) & set(chat(SYSTEM, **other).hashes)


def test_what_engines_ignore_changes_no_hash():
    plain = chat({"role": "user", "content": QUESTION}, tools_json=compact(TOOLS))
    part = {"type": "text", "text": QUESTION, "extra_json": compact(MARK)}
    marked = chat(
        {"role": "user", "parts": [part], "extra_json": compact(MARK)},
        tools_json=compact([TOOLS[0] | MARK]),
        sampling={"temperature": 2},
    )
    assert marked == plain


def test_an_image_counts_by_its_content_and_not_by_its_size():
    def image(data, **more):
        fields = compact({"image_url": {"url": data}} | more)
        return chat({"role": "user", "parts": [{"type": "image_url", "extra_json": fields}]})

    assert image("a" * 1_000_000).tokens == image("b").tokens < 600
    assert image("a").hashes != image("b").hashes == image("b", **MARK).hashes


def test_token_ids_count_exactly_and_a_list_has_a_longest_prompt():
    prompts = [{"token_ids": range(300)}, {"token_ids": range(100)}]
    digest = digest_of(Request(completion={"prompts": prompts}), "m")
    assert (digest.tokens, digest.longest, len(digest.hashes)) == (400, 300, 4)


def test_a_huge_prompt_gets_a_bounded_number_of_hashes():
    digest = chat({"role": "user", "content": "x" * 30_000_000})
    assert len(digest.hashes) == 8192 and digest.tokens >= 7_500_000


def test_tools_that_are_no_json_are_left_to_the_engine():
    assert chat(SYSTEM, tools_json='[{"cache_control"').hashes
