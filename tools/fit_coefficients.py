"""Derive the polynomials of the tail kernels with mpmath.

python tools/fit_coefficients.py > src/skysift/kernels/coefficients.py
"""

import mpmath as mp

mp.mp.dps = 60
TOLERANCE = mp.mpf("1e-13")
TEMME_FROM = 20
ERFCX_SHIFT = 3
BETA_TERMS = 20


def chebyshev(function, low, high, tolerance):
    """The shortest Chebyshev fit within `tolerance`, constant term first."""
    for terms in range(1, 40):
        poly, error = mp.chebyfit(function, [low, high], terms, error=True, asc=True)
        if error < tolerance:
            return poly
    raise ArithmeticError("no fit")


def through_whole_numbers(function, nodes):
    """A polynomial in 1/n. It need only hold at whole n, so the first few are matched exactly."""
    powers = mp.matrix([[mp.mpf(n) ** -k for k in range(len(nodes))] for n in nodes])
    poly = list(mp.lu_solve(powers, [function(mp.mpf(n)) for n in nodes]))
    for n in [*range(1, 60), 100, 300, 5000]:
        assert abs(mp.polyval(poly, mp.mpf(1) / n, asc=True) - function(mp.mpf(n))) < TOLERANCE, n
    return poly


def stirling_error(n):
    return mp.loggamma(n + 1) - (n * mp.log(n) - n + mp.log(2 * mp.pi * n) / 2)


def crossover(n):
    """How far above n the mean lies where P(N < n) = P(N > n)."""

    def imbalance(gap):
        below = [mp.gammainc(a, n + gap, mp.inf, regularized=True) for a in (n, n + 1)]
        return sum(below) - 1

    return mp.findroot(imbalance, mp.mpf(1) / 6)


def eta(s):
    """Temme's variable at x/a = (1 + s)/(1 - s)."""
    mu = 2 * s / (1 - s)
    return mp.sign(s) * mp.sqrt(2 * (mu - mp.log1p(mu)))


def temme_taylor(orders, terms=70):
    """Taylor series in eta of each c_k, where c_k = c_(k-1)'/eta + constant/mu has no pole."""
    mu = [0, mp.mpf(1)]  # from mu * mu' = eta * (1 + mu)
    for m in range(2, terms + 2):
        mu.append((mu[m - 1] - sum(j * mu[j] * mu[m + 1 - j] for j in range(2, m))) / (m + 1))
    eta_over_mu = [mp.mpf(1)]
    for m in range(1, terms):
        eta_over_mu.append(-sum(mu[j + 1] * eta_over_mu[m - j] for j in range(1, m + 1)))
    series = [eta_over_mu[1:]]
    for _ in range(orders - 1):
        last = series[-1]
        series.append([(m + 2) * last[m + 2] - last[1] * series[0][m] for m in range(len(last) - 2)])
    return series


def beta_slopes(terms):
    """The series of du/dt, from the first power of t on, each coefficient a polynomial in skew².

    With p = (1 + skew)/2, t²/2 = (ln(1 - p + p e^u) - p u)/(p (1 - p)). Odd powers lack a factor of skew.
    """

    def series(skew):
        # g = t/u' obeys g g' = t (1 - skew g - (1 - skew²) g²/4).
        g = [0, mp.mpf(1)]
        for m in range(2, terms + 2):
            square = sum(g[j] * g[m - 1 - j] for j in range(1, m - 1))
            cross = sum(j * g[j] * g[m + 1 - j] for j in range(2, m))
            g.append((-skew * g[m - 1] - (1 - skew**2) * square / 4 - cross) / (m + 1))
        slope = [mp.mpf(1)]
        for m in range(1, terms + 1):
            slope.append(-sum(g[j + 1] * slope[m - j] for j in range(1, m + 1)))
        return slope

    skews = [mp.mpf(j + 1) / terms for j in range(terms // 2 + 1)]
    values = [series(skew) for skew in skews]
    for k in range(1, terms + 1):
        size = k // 2 + 1
        powers = mp.matrix([[skew ** (k % 2 + 2 * j) for j in range(size)] for skew in skews[:size]])
        yield list(mp.lu_solve(powers, [row[k] for row in values[:size]]))


def scaled_erfc(t):
    if t >= 1:
        return 1 / (2 * mp.sqrt(mp.pi))
    z = ERFCX_SHIFT * (1 + t) / (1 - t)
    return mp.erfc(z) * mp.exp(z * z) * (z + ERFCX_SHIFT) / 2


def rows(poly, indent):
    numbers = [f"{float(c)!r}," for c in poly]
    return "\n".join(" " * indent + " ".join(numbers[i : i + 4]) for i in range(0, len(numbers), 4))


def show(name, meaning, poly):
    print(f"# {meaning}\n{name} = (\n{rows(poly, 4)}\n)")


def main():
    print('"""Polynomials, constant term first. Written by tools/fit_coefficients.py."""\n\n# fmt: off')
    print(f"TEMME_FROM = {TEMME_FROM}.0\nERFCX_SHIFT = {ERFCX_SHIFT}.0")
    nodes = [1, 2, 3, 4, 5, 6, 8, 11, 17, 36, 300]
    show("STIRLING", "ln n! less Stirling's formula, in 1/n", through_whole_numbers(stirling_error, nodes))
    show("CROSSOVER", "mean - n where both tails are equal, in 1/n", through_whole_numbers(crossover, nodes))

    def atanh_ratio(square):
        return 2 * mp.atanh(mp.sqrt(square)) / mp.sqrt(square) if square else 2

    show("LOG", "ln((1 + s)/(1 - s))/s, in s^2", chebyshev(atanh_ratio, 0, mp.mpf("0.02945"), 1e-16))
    show(
        "HALF_ERFCX",
        "erfcx(z) (z + shift)/2 for z > -0.03, in (z - shift)/(z + shift)",
        chebyshev(scaled_erfc, -1.025, 1, TOLERANCE / 10),
    )
    reach = mp.mpf("0.334")
    over_s = chebyshev(lambda s: eta(s) / s if abs(s) > 1e-20 else 2, -reach, reach, TOLERANCE)
    show("ETA", "eta/s, in s = (x - a)/(x + a), for |s| <= 1/3", over_s)

    def bessel(u):
        variance = 2 * (1 + u) / (1 - u) if u < 1 else mp.mpf(10) ** 30
        return mp.besseli(0, variance) * mp.exp(-variance) * mp.sqrt(variance + 2)

    show("BESSEL", "exp(-V) I0(V) sqrt(V + 2), in (V - 2)/(V + 2)", chebyshev(bessel, -1, 1, 1e-4))
    for k, taylor in enumerate(temme_taylor(8)):

        def term(s, taylor=taylor):
            return mp.polyval(taylor, eta(s), asc=True) / mp.sqrt(2 * mp.pi)

        fit = chebyshev(term, -reach, reach, TOLERANCE * TEMME_FROM**k)
        show(f"TEMME_{k}", f"c_{k}/sqrt(2 pi), in s", fit)

    def stirling_real(t):
        return stirling_error(2 / (1 + t)) * 2 / (1 + t) if t > -1 else mp.mpf(1) / 12

    fit = chebyshev(stirling_real, -1, 1, TOLERANCE / 10)
    show("STIRLING_REAL", "z (ln z! less Stirling's formula) for z >= 1, in 2/z - 1", fit)
    print("# du/dt of the incomplete beta function by power of t, in skew^2\nBETA_SLOPES = (")
    for poly in beta_slopes(BETA_TERMS):
        print(f"    (\n{rows(poly, 8)}\n    ),")
    print(")")


if __name__ == "__main__":
    main()
