"""Reading an engine's load from its Prometheus metrics."""

import pytest

from data_plane.sidecar.parts.gauges import Gauges, labels_of
from tokenplane.v1.profile_pb2 import Load

GAUGES = Gauges("e:running", "e:waiting", rank_label="rank")


def test_a_label_value_is_not_mistaken_for_other_labels():
    metrics = r'e:running{model="a\",rank=\"7\"} 9",rank="0"} 2.0 1700000000000'
    assert GAUGES.read(metrics) == Load(running=2)
    assert labels_of("e:running", metrics)[0] == {"model": 'a",rank="7"} 9', "rank": "0"}


@pytest.mark.parametrize(
    "line",
    [
        "e:running NaN",
        "e:running -1",
        "e:running Inf",
        "e:running x",
        "e:running{",
        "e:runnings 5",
    ],
)
def test_an_unusable_line_does_not_hide_the_other_gauges(line):
    assert GAUGES.read(f"{line}\r\ne:waiting 3\r\n") == Load(waiting=3)
