import json
import logging

import pytest

from tokenplane.app.logs import JsonFormatter, TextFormatter

FORGED = "a\n2026-01-01T00:00:00.000Z ERROR \x1b[31mforged"


@pytest.fixture
def record():
    fields = {"name": "tokenplane.x", "levelname": "INFO", "created": 1.0, "msecs": 5.0}
    return logging.makeLogRecord(fields | {"msg": FORGED, "fields": {"running": 2}})


def test_a_text_record_is_one_line_that_escapes_control_characters(record):
    assert TextFormatter("engine-0").format(record) == (
        r"1970-01-01T00:00:01.005Z INFO [engine-0] a\n2026-01-01T00:00:00.000Z ERROR \x1b[31mforged"
        " running=2"
    )


def test_a_json_record_keeps_its_message_and_its_fields(record):
    assert json.loads(JsonFormatter("").format(record)) == {
        "time": "1970-01-01T00:00:01.005Z",
        "level": "info",
        "logger": "tokenplane.x",
        "message": FORGED,
        "running": 2,
    }
