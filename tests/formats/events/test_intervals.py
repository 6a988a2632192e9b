import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from skysift.formats.events.intervals import Lookup, covered

VALUES = np.append(np.arange(-2, 620) / 2, [np.nan, np.inf, -np.inf])


@given(count=st.sampled_from([0, 1, 2, 7, 8, 16, 31, 100]), depth=st.integers(1, 2), seed=st.integers(0, 99))
def test_a_value_finds_the_interval_that_covers_it(count, depth, seed):
    random = np.random.default_rng(seed)
    low = random.integers(0, 300, count).astype(float)
    high = low + random.integers(0, 6, count)
    inside = ((VALUES[:, None] >= low) & (VALUES[:, None] < high)).sum(axis=1) >= depth
    start, stop = covered(low, high, depth)

    lost = Lookup.of(start, stop, np.arange(len(start))).add(VALUES, found := np.zeros(len(VALUES)))

    assert_array_equal(found, np.where(inside, np.searchsorted(start, VALUES, "right") - 1, np.nan))
    assert lost == (~inside).sum()
