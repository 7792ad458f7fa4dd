"""JSON as clients and engines write it: known keys in any order, among unknown ones."""

from hypothesis import strategies as st

texts = st.text(max_size=6)
integers = st.integers(-(2**70), 2**70) | st.integers(-3, 9)
floats = st.floats(allow_nan=False, allow_infinity=False)
anything = st.recursive(
    st.none() | st.booleans() | integers | floats | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


@st.composite
def objects(draw, required=None, wild=False, **optional):
    """An object with some of the keys, each of which may be null, or if `wild` anything."""
    other = anything if wild else st.none()
    required = required or {}
    keys = draw(st.lists(st.sampled_from(list(optional)), unique=True)) if optional else []
    value = {key: draw(values) for key, values in required.items()}
    value |= {key: draw(optional[key] | optional[key] | other) for key in optional if key in keys}
    value |= draw(st.dictionaries(texts.map("x_{}".format), anything, max_size=2))
    if draw(st.booleans()):
        return dict(draw(st.permutations(list(value.items()))))
    return value


def some(items, least=0):
    return st.lists(items, min_size=least, max_size=3)


def same(left, right):
    """Equal with the same key order. 1 and 1.0 are one JSON number, but true is not 1."""
    if isinstance(left, dict) and isinstance(right, dict):
        return list(left) == list(right) and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    return left == right and isinstance(left, bool) == isinstance(right, bool)
