"""Translates requests and answers in process, without a server."""

import json

from data_plane.access.keys import Access
from data_plane.apis.catalog import APIS
from data_plane.codec.checkpoints import Checkpoint
from data_plane.codec.requests import request_json
from tokenplane.v1.output_pb2 import Origin, Output, Usage
from tokenplane.v1.step_pb2 import End

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
ORIGIN = Origin(model="m")
SCHEMA = {"type": "object", "properties": {"key": {"type": "string"}}}


def cipher():
    return Access().cipher("")


def translate(body, previous=None):
    api = APIS[MESSAGES if "messages" in body else RESPONSES]
    return api.translate(body, previous, cipher(), Checkpoint())


def chat_of(body, previous=None):
    return request_json(translate(body, previous).request)


def ignored_in(body):
    return list(translate(body).request.ignored_fields)


def tool_names(chat):
    return [tool["function"]["name"] for tool in chat.get("tools", ())]


def user(content="Hi"):
    return {"role": "user", "content": content}


def call_piece(index, arguments, name=None, id=None):
    """An output with one piece of a tool call. Only the first piece has a name."""
    call = {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}
    return Output(choices=[{"tool_calls_json": json.dumps([call])}])


def finish(reason):
    return Output(choices=[{"finish_reason": reason}])


def end_of(completion_tokens=5):
    return End(usage=Usage(prompt_tokens=20, completion_tokens=completion_tokens))


def whole(writer, outputs, **usage):
    return json.loads(writer.whole(ORIGIN, outputs, end_of(**usage)).body)


def stream(writer, pieces, **usage):
    """Return the events. A piece is an output, or a (text, kind) delta."""
    data = writer.begin(ORIGIN)
    for piece in pieces:
        if isinstance(piece, Output):
            data += writer.output(piece)
        elif template := writer.template(piece[1]):  # As the facade's sink does.
            data += template.fill(piece[0], 0)
        else:
            data += writer.delta(*piece, 0)
    data += writer.ending(end_of(**usage))
    return [json.loads(line[6:]) for line in data.split(b"\n") if line.startswith(b"data: ")]
