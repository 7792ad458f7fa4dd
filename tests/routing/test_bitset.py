from hypothesis import given, settings
from hypothesis import strategies as st

from control_plane.routing.bitset import BitSlicedCounts, nth, numbers_after

numbers = st.sets(st.integers(0, 200), min_size=1)
quick = settings(derandomize=True, deadline=None, max_examples=50)


def members(numbers):
    return sum(1 << number for number in numbers)


@quick
@given(numbers, st.integers(-1, 210), st.integers(0, 9))
def test_members_come_in_turn_and_by_position(numbers, after, most):
    ranked = sorted(numbers)
    expected = [n for n in ranked if n > after] + [n for n in ranked if n <= after]
    assert numbers_after(members(numbers), after, most) == expected[:most]
    assert [nth(members(numbers), at) for at in range(len(ranked))] == ranked


@quick
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 2**40), st.integers(1, 1023))))
def test_sliced_counts_agree_with_a_scan(changes):
    counts = [0] * 10
    sliced = BitSlicedCounts(counts.__getitem__, 1023)
    for number, count, among in changes:
        counts[number] = count
        sliced.stale |= 1 << number
        chosen = {n: counts[n] for n in range(10) if among >> n & 1}
        assert sliced.total(among) == sum(chosen.values())
        assert sliced.least(among) == members(
            n for n in chosen if chosen[n] == min(chosen.values())
        )


def test_sliced_counts_find_the_counts_that_reach_a_bound():
    counts = [5, 0, 12, 7, 12, 8]
    sliced, members = BitSlicedCounts(counts.__getitem__, 0b111111), 0b111011
    for bound in range(20):
        wanted = sum(1 << at for at, count in enumerate(counts) if count >= bound)
        assert sliced.at_least(members, bound) == wanted & members
