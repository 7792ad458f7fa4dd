import json

from hypothesis import given
from hypothesis import strategies as st

from data_plane.apis.event_template import TEXT_PLACEHOLDER, TIME_PLACEHOLDER, template_of

WORDS = st.text() | st.sampled_from(["100%", "%b", "%%", TIME_PLACEHOLDER])


@given(
    st.lists(st.sampled_from([TEXT_PLACEHOLDER, TIME_PLACEHOLDER, "50%", "%b"]), max_size=4),
    WORDS,
    st.floats(0, 1e12),
)
def test_a_filled_template_is_its_event_with_the_deltas_values(values, text, timestamp):
    filled = template_of(json.dumps(values).encode()).fill(text, timestamp)
    marks = {TEXT_PLACEHOLDER: text, TIME_PLACEHOLDER: timestamp}
    assert json.loads(filled) == [marks.get(value, value) for value in values]
