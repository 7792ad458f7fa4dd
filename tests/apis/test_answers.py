import base64
import json
import struct
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from data_plane.answers.transcript import Transcript
from data_plane.apis.catalog import APIS
from data_plane.codec.outputs import decode_output
from data_plane.contract.deltas import NO_TOKEN, TEXT
from data_plane.sidecar.upstream.request import PATH_OF
from tests.codec.strategies import same
from tokenplane.v1.output_pb2 import Origin, Output
from tokenplane.v1.request_pb2 import Request
from tokenplane.v1.step_pb2 import End

USAGE = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 5}
END = End(usage=USAGE)
FINISH = Output(choices=[{"finish_reason": "stop"}])


class Chunks:
    """An API's writer behind a transcript, as in a facade. Each method gives the events."""

    def __init__(self, kind, model, include_usage):
        request = Request(
            **{kind: {"stream_options": {"include_usage": include_usage}}}, stream=True
        )
        writer, self._written = APIS[PATH_OF[kind]].writer(request), []
        sink = SimpleNamespace(
            accepted=writer.begin,
            delta=lambda text, _, *rest: self._written.append(writer.delta(text, *rest)),
            output=lambda output: self._written.append(writer.output(output)),
        )
        self._transcript, self.ending = Transcript(request, sink), writer.ending
        self._transcript.accepted(Origin(model=model))

    def text(self, text, kind=TEXT, timestamp=0.0):
        self._transcript.delta(text, NO_TOKEN, kind, timestamp)
        return self._written.pop()

    def output(self, output):
        self._transcript.output(output)
        return self._written.pop()


def unary_answer(kind, output, end, model, as_base64):
    request = Request(**{kind: {"encoding_format": "base64"} if as_base64 else {}})
    return APIS[PATH_OF[kind]].writer(request).whole(Origin(model=model), [output], end).body


def events(stream):
    assert stream.endswith(b"data: [DONE]\n\n")
    return [json.loads(each.removeprefix(b"data: ")) for each in stream.split(b"\n\n")[:-2]]


def engines_chunk(text, model="local"):
    choice = {"finish_reason": None, "index": 0, "delta": {"content": text}}
    return {"choices": [choice], "created": 7, "id": "theirs", "model": model, "own": [1]}


def template(text):
    output = decode_output("chat", engines_chunk(text), True)
    output.template = True
    return output


def test_bare_deltas_become_openais_chunks():
    chunks = Chunks("chat", "m", include_usage=True)
    only_an_id = Output(choices=[{"index": 1, "text": "", "token_ids": [5]}])
    second_choice = Output(choices=[{"index": 1, "text": "z"}])
    stream = chunks.text("") + chunks.text("a") + chunks.text('"\n') + chunks.output(only_an_id)
    stream += chunks.output(second_choice) + chunks.output(FINISH) + chunks.ending(END)
    *deltas, last = values = events(stream)
    assert all(ChatCompletionChunk.model_validate(value) for value in values)
    assert len({(value["id"], value["created"], value["model"]) for value in values}) == 1
    assert [value["choices"][0]["delta"] for value in deltas] == [
        {"role": "assistant", "content": "a"},
        {"content": '"\n'},
        {"role": "assistant", "content": "z"},
        {},
    ]
    assert [value["usage"] for value in deltas] == [None] * 4
    assert (last["choices"], last["usage"]) == ([], USAGE)


def test_usage_comes_only_when_asked_for():
    chunks = Chunks("completion", "m", include_usage=False)
    values = events(chunks.text("a") + chunks.text("b") + chunks.ending(END))
    assert [value["choices"][0]["text"] for value in values] == ["a", "b"]
    assert not any("usage" in value for value in values)


@given(st.text(), st.text())
def test_a_template_gives_what_the_engine_wrote_under_the_public_name(first, second):
    chunks = Chunks("chat", "public", include_usage=True)
    stream = chunks.output(template(first)) + chunks.text(second) + chunks.ending(END)
    assert same(events(stream), [engines_chunk(text, "public") for text in (first, second)])


def test_an_answer_keeps_its_id_when_another_kind_of_engine_continues_it():
    chunks = Chunks("chat", "m", include_usage=True)
    values = events(
        chunks.text("a") + chunks.output(template("b")) + chunks.text("c") + chunks.ending(END)
    )
    assert len({(value["id"], value["created"]) for value in values}) == 1

    chunks = Chunks("chat", "m", include_usage=True)
    values = events(
        chunks.output(template("a")) + chunks.text("b") + chunks.output(FINISH) + chunks.ending(END)
    )
    assert {(value["id"], value["created"]) for value in values} == {("theirs", 7)}
    assert values[2]["choices"][0]["delta"] == {}
    assert values[3]["usage"] == USAGE


def test_bare_plain_answers_become_openais():
    output = Output(choices=[{"text": "hi", "finish_reason": "stop", "token_ids": [1]}])
    chat = ChatCompletion.model_validate_json(unary_answer("chat", output, END, "m", False))
    assert (chat.choices[0].message.content, chat.usage.total_tokens, chat.model) == ("hi", 5, "m")
    text = Completion.model_validate_json(unary_answer("completion", output, END, "m", False))
    assert text.choices[0].text == "hi"


def test_vectors_are_base64_if_that_was_asked():
    output = Output(embeddings=[{"values": [0.5, 2]}])
    [vector] = json.loads(unary_answer("embedding", output, END, "m", True))["data"]
    assert struct.unpack("<2f", base64.b64decode(vector["embedding"])) == (0.5, 2)


def test_nothing_is_added_to_a_verbatim_answer():
    value = {"choices": [{"message": {"content": "hi"}}]}
    body = unary_answer("chat", decode_output("chat", value, False), END, "m", False)
    assert json.loads(body) == value
