import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp

from skysift.kernels import marginals
from skysift.kernels.marginals import add_logs, add_weighted

DTYPES = ["f8", "f4", "i8", "i4", "i2", "u1", "u2", "?", ">f8", "f2"]


def laid_out(values, random):
    """The same values, with the axes in any order in memory, and perhaps padded, spaced or reversed."""
    order = random.permutation(values.ndim)
    steps = random.choice([1, 2, -1], values.ndim, p=[0.8, 0.1, 0.1])
    room = [n * abs(step) + (random.random() < 0.2) for n, step in zip(values.shape, steps, strict=True)]
    view = np.zeros([room[axis] for axis in order], values.dtype).transpose(np.argsort(order))
    view = view[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, values.shape), ...)]
    view[...] = values
    return view


@settings(max_examples=400)
@given(seed=st.integers(0, 2**32), dtype=st.sampled_from(DTYPES))
def test_sums_match_numpy_for_any_axes_layout_and_type(seed, dtype):
    random = np.random.default_rng(seed)
    shape = random.choice([1, 2, 3, 7], random.integers(0, 5))
    if shape.size:
        shape[random.integers(shape.size)] = random.choice([5, 255, 700, 2100])
    values = np.array(random.uniform(0, 100, shape)).astype(dtype)
    if values.dtype.kind == "f":
        values[random.random(shape) < 0.1] = np.nan
    weight = random.choice([0, np.nan, 0.5, 3.1], np.where(random.random(shape.size) < 0.5, shape, 1))
    axes = tuple(np.flatnonzero(random.random(shape.size) < 0.5))
    expected = 1 + np.nansum(values.astype(float) * weight, axes, keepdims=True)
    out = np.ones(expected.shape[::-1]).T

    assert add_weighted(laid_out(values, random), np.asarray(weight), out)

    assert_allclose(out, expected, rtol=1e-12)
    assert len(marginals._add.signatures) == 1


def test_broadcast_values_count_each_time():
    out = np.zeros((1, 3))
    add_weighted(np.broadcast_to(np.arange(3.0), (4, 3)), np.ones((1, 1)), out)
    assert out.tolist() == [[0, 4, 8]]


@pytest.mark.parametrize(("value", "whole"), [(-1e-300, False), (np.inf, False), (2.5, True)])
def test_a_bad_value_is_reported_unless_its_weight_is_zero(value, whole):
    values, weight = np.ones(5000), np.ones(5000)
    values[4321] = value
    assert not add_weighted(values, weight, np.zeros(1), whole=whole)
    weight[4321] = 0
    assert add_weighted(values, weight, out := np.zeros(1), whole=whole)
    assert out[0] == 4999


@pytest.mark.parametrize("spread", [1, 3000])
def test_logarithms_add_as_in_scipy(spread):
    logs = np.random.default_rng(0).normal(-5000, spread, (4, 5, 6))
    logs[0, 0] = -np.inf
    out = np.full((4, 1, 6), -5000.0 - 10 * spread)
    expected = np.logaddexp(out, logsumexp(logs, 1, keepdims=True))
    add_logs(logs, out)
    assert_allclose(out, expected, rtol=1e-14)
