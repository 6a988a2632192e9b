import numba
import numpy as np

from skysift.kernels.exponential import exp


def test_exp_is_within_a_few_ulp_of_numpy():
    x = np.append(np.random.default_rng(0).uniform(-708, 709, 100_000), [0, -708, 709, 1e-300])

    found = numba.vectorize(lambda value: exp(value))(x)

    np.testing.assert_allclose(found, np.exp(x), rtol=1e-15)
