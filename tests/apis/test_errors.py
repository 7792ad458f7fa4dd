import json

import pytest

from data_plane.apis.catalog import APIS, errors_at
from data_plane.contract.failure import Failure
from tokenplane.v1 import error_pb2 as error
from tokenplane.v1.request_pb2 import Request

LOST = Failure(error.REASON_ENGINE_LOST, "it died\n\ndata: [DONE]")


def http_error(failure):
    return errors_at("/").error_reply(failure)


def error_event(failure, path="/"):
    return errors_at(path).error_event(failure)


def parse(event):
    *lines, data = event.removesuffix(b"\n\n").split(b"\n")
    return lines, json.loads(data.removeprefix(b"data: "))


@pytest.mark.parametrize("reason", error.Reason.values()[1:])
def test_every_reason_has_a_status_and_openais_shape(reason):
    status, body, _ = http_error(Failure(reason, "why", "field"))
    assert (status == 500) == (reason == error.REASON_INTERNAL)
    detail = json.loads(body)["error"]
    assert list(detail) == ["message", "type", "param", "code"]
    assert (detail["message"], detail["param"]) == ("why", "field")


def test_an_engines_own_error_is_kept():
    body = b'{\n"error": {"code": 422, "message": "no"}}'
    own = error.HttpReply(status=422, body=body, content_type="application/problem+json")
    failure = Failure(error.REASON_INVALID_REQUEST, "no", http=own)
    assert http_error(failure) == (422, body, "application/problem+json")
    assert parse(error_event(failure)) == ([], json.loads(body))


def test_an_error_never_has_a_status_of_success():
    own = error.HttpReply(status=200, body=b"<html>")
    failure = Failure(error.REASON_ENGINE_FAILED, "garbage", http=own)
    assert http_error(failure).status == 502
    assert parse(error_event(failure))[1]["error"]["message"] == "garbage"


def test_each_api_gets_its_own_error_event():
    lines, value = parse(error_event(LOST, "/v1/chat/completions"))
    assert (lines, value["error"]["code"]) == ([], "engine_lost")
    assert parse(error_event(LOST, "/v1/messages")) == (
        [b"event: error"],
        {"type": "error", "error": {"type": "api_error", "message": LOST.message}},
    )
    lines, value = parse(APIS["/v1/responses"].writer(Request()).failed(LOST))
    assert (lines, value["type"], value["message"]) == ([b"event: error"], "error", LOST.message)
