import numpy as np
import pytest

from coalscope.datasets import cascade_hurst, make_brownian_relief, make_cascade


def test_cascades_box_masses_scale_as_theory_says():
    cascade, q = make_cascade(6, random_state=0), np.array([-3.0, 0.5, 4])
    coarser = cascade.reshape(32, 2, 32, 2).sum(axis=(1, 3))
    tau = [np.log2((coarser**order).sum() / (cascade**order).sum()) for order in q]
    np.testing.assert_allclose(q * cascade_hurst(q) - 2, tau)
    assert cascade_hurst(0) == pytest.approx(cascade_hurst(1e-7))


@pytest.mark.parametrize("hurst", [0.2, 0.6, 0.9])
def test_brownian_increments_have_the_stated_variance(hurst):
    surfaces = np.array([make_brownian_relief(8, hurst, seed) for seed in range(2000)])
    for row, column in (0, 1), (3, 0), (7, 7):
        variance = np.var(surfaces[:, row, column] - surfaces[:, 0, 0])
        assert variance == pytest.approx(np.hypot(row, column) ** (2 * hurst), rel=0.1)
