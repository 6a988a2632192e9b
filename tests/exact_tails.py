"""Negative binomial and binomial tails from mpmath, by quadrature, so that any size takes the same time."""

import mpmath as mp


def log_beta_integrals(a, b, x, y):
    """ln I_x(a, b) and ln I_y(b, a). The one away from the peak is integrated over the log odds."""
    gap = a * y - b * x
    if gap < 0:
        return log_beta_integrals(b, a, y, x)[::-1]
    log_front = a * mp.log(x) + b * mp.log(y) + mp.loggamma(a + b) - mp.loggamma(a) - mp.loggamma(b)
    width = 1 / (gap + mp.sqrt((a + b) * x * y) + 1)
    nodes = [0, width]
    while (exponent := lambda u: -a * u - (a + b) * mp.log(y + x * mp.exp(-u)))(nodes[-1]) > -60:
        nodes.append(nodes[-1] * 2 if nodes[-1] < 8 else nodes[-1] + 8 / min(a, 1))
    far = log_front + mp.log(
        mp.quad(lambda u: mp.exp(exponent(u)), nodes, method="gauss-legendre", maxdegree=4)
    )
    return far, mp.log(-mp.expm1(far))


def negative_binomial_tails(n, lam, sigma):
    """ln P(N <= n) and ln P(N >= n) for mean lam and variance lam + sigma²."""
    with mp.workdps(50):
        n, lam, variance = mp.mpf(int(n)), mp.mpf(float(lam)), mp.mpf(float(sigma)) ** 2
        shape, x, y = lam**2 / variance, variance / (lam + variance), lam / (lam + variance)
        if n == 0:
            return float(shape * mp.log(y)), 0.0
        return float(log_beta_integrals(n + 1, shape, x, y)[1]), float(log_beta_integrals(n, shape, x, y)[0])


def binomial_tails(on, off, alpha):
    with mp.workdps(50):
        on, off, alpha = mp.mpf(int(on)), mp.mpf(int(off)), mp.mpf(float(alpha))
        x, y = alpha / (1 + alpha), 1 / (1 + alpha)
        lower = log_beta_integrals(on + 1, off, x, y)[1] if off else 0
        upper = log_beta_integrals(on, off + 1, x, y)[0] if on else 0
        return float(lower), float(upper)
