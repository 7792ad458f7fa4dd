import gzip
import json

import pytest

from control_plane.simulator.trace import TracedRequest, TraceError, read_trace


def line(timestamp=0, input_length=600, output_length=5, hash_ids=(7, 8), **more):
    lengths = {"input_length": input_length, "output_length": output_length}
    return json.dumps({"timestamp": timestamp, "hash_ids": hash_ids} | lengths | more)


TEXT = f"{line(5000)}\n{line(6500, 1024, 0, [7, 9], note='é')}\n"
REQUESTS = [TracedRequest(0, 600, 5, (0, 1)), TracedRequest(1.5, 1024, 1, (0, 3))]


def read(tmp_path, data):
    (tmp_path / "trace").write_bytes(data)
    return read_trace(tmp_path / "trace")


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n  \r\n").encode(),
        TEXT.strip().encode(),
        TEXT.replace("600", "600.0").replace("6500", '"6500"').encode(),
        "\n".join(reversed(TEXT.splitlines())).encode(),
        gzip.compress(TEXT.encode(), mtime=0),
    ],
    ids=["plain", "bom", "utf-16", "crlf", "no-newline", "spelling", "unsorted", "gzip"],
)
def test_files_as_people_save_them(tmp_path, data):
    assert read(tmp_path, data) == REQUESTS


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        ("{broken", "not one JSON object"),
        ("[1]", "Expected `object`"),
        ('{"timestamp": 1}', "input_length"),
        (line(input_length=-1), "input_length"),
        (line(timestamp="noon"), "timestamp"),
        (line(hash_ids=[[1]]), "hash_ids"),
        (line(hash_ids=[1, 2, 3]), "--block-tokens"),
    ],
)
def test_a_bad_line_is_named_by_its_number(tmp_path, bad, named):
    with pytest.raises(TraceError, match=f"line 4: .*{named}"):
        read(tmp_path, f"{TEXT}\n{bad}\n".encode())


def test_an_empty_or_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match="holds no requests"):
        read(tmp_path, b"\n")
    with pytest.raises(TraceError, match=r"cannot read .*absent"):
        read_trace(tmp_path / "absent")


def test_prompts_are_equal_exactly_as_far_as_their_ids(tmp_path):
    lines = [line(hash_ids=ids) for ids in ([1, 2], [1, 2], [3, 2], [1])]
    same, again, other, short = (r.prompt(512) for r in read(tmp_path, "\n".join(lines).encode()))
    assert same == again and len(same) == len(short) == 2400
    assert other[2048:] != same[2048:] != short[2048:] and short[:2048] == same[:2048]
