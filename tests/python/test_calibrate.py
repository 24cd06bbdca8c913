"""bench/calibrate/fit.py, on a cost model whose true rates are known."""

import numpy as np

from calibrate.fit import fit, score


def test_the_fit_finds_the_rates_that_made_the_times():
    demands = np.random.default_rng(0).lognormal(size=(200, 4))
    layers = np.arange(200) // 10

    def model(rates):
        return rates[0] * demands[:, 0] + np.maximum(demands[:, 1] * rates[1], demands[:, 2:] @ rates[2:])

    true, start = np.array([1.0, 6.0, 0.5, 2.0]), np.array([3.0, 2.0, 1.0, 1.0])
    assert score(model(start), model(true), layers).regret > 0.05
    np.testing.assert_allclose(fit(model, start, model(true), layers), true, rtol=0.02)
