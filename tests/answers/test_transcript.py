import json
from unittest.mock import Mock

import pytest

from data_plane.answers.choice import ReceivedChoice
from data_plane.answers.transcript import Transcript
from data_plane.codec.outputs import decode_output
from data_plane.contract.deltas import REASONING, TEXT, TOOL_ARGUMENTS
from data_plane.contract.failure import Failure
from tests.harness.scripted import chat
from tests.sidecar.mocks import agent
from tokenplane.v1.output_pb2 import Choice, Origin, Output


def transcript():
    made = Transcript(chat(), Mock())
    made.accepted(Origin())
    return made


@pytest.mark.parametrize("style", agent.STYLES)
def test_every_part_of_an_answer_is_kept(style):
    kept = transcript()
    for chunk in agent.chunks(style, with_ids=False):
        kept.output(decode_output("chat", chunk, streamed=True))
    for kind in (TEXT, REASONING, TOOL_ARGUMENTS + 1):
        kept.delta("!", 1, kind, 0.0)
    assert kept.deltas == 37
    progress = kept._first.progress(0)
    assert progress.text == progress.reasoning == agent.TEXT + "!"
    calls = json.loads(progress.tool_calls_json)
    assert [(call["id"], *call["function"].values()) for call in calls] == [
        ("call_0", "first", agent.TEXT),
        ("call_1", "second", agent.TEXT + "!"),
    ]
    restored = ReceivedChoice()
    restored.restore(progress)
    assert restored.progress(0) == progress


def test_output_that_is_neither_text_reasoning_nor_a_call_is_never_spliced():
    kept = transcript()
    kept.output(Output(choices=[Choice(message_extra_json='{"audio": {"data": "AA=="}}')]))
    assert kept.begun
    with pytest.raises(Failure, match="other output"):
        kept.write_resume()
