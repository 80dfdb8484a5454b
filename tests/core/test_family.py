"""One contract for every family, and how a response gets its family."""

import numpy as np
import pytest
import torch
from scipy import stats

from torchsparse_ts.core.drift import READY_DRIFTS
from torchsparse_ts.core.family import Binary, Counts, Family, Gaussian, Mixed, family_of

# A family, and a mean and a fitted variance for each of two responses.
LAWS = [
    (Gaussian(), [-3.0, 40.0], [0.5, 9.0]),
    (Gaussian(lower=0.0), [8.0, 40.0], [0.5, 9.0]),
    (Counts(), [0.3, 12.0], [0.1, 60.0]),
    (Binary(), [0.1, 0.7], [9.0, 9.0]),
    (Mixed(torch.tensor([[True], [False]]), Gaussian()), [2.0, -5.0], [5.0, 2.0]),
]


def test_every_family_is_under_contract():
    assert {type(law[0]) for law in LAWS} == set(Family.__subclasses__())


@pytest.mark.parametrize(("family", "mean", "fitted"), LAWS)
def test_sampler_density_distribution_variance_and_range_agree(family, mean, fitted, generator):
    mean, fitted = (
        torch.tensor(part, dtype=torch.float64)[:, None].expand(2, 40_000) for part in (mean, fitted)
    )
    draws, variance = family.sample(mean, fitted, generator), family.variance(mean, fitted)[:, 0]
    assert torch.equal(family.nearest(draws), draws)
    assert ((draws.mean(1) - mean[:, 0]).abs() < 4 * (variance / 40_000).sqrt()).all()
    torch.testing.assert_close(draws.var(1), variance, rtol=0.05, atol=0)
    uniform = family.uniform(draws, mean, fitted, torch.rand(mean.shape, generator=generator))
    assert stats.kstest(uniform.T, "uniform").pvalue.min() > 1e-3

    wild = family.nearest(torch.tensor([[-1e9, 1e9]] * 2, dtype=torch.float64))
    assert ((wild >= family.lower) & (wild <= family.upper)).all()
    grid = torch.linspace(-20, 200, 88_001, dtype=torch.float64).expand(2, -1)
    points, arguments = family.nearest(grid), (mean[:, :1], fitted[:, :1])
    for values, density, below in zip(
        points, family.log_density(points, *arguments).exp(), family.cdf(points, *arguments), strict=True
    ):
        values, first = np.unique(values, return_index=True)
        mass = density[first].numpy() * np.gradient(values)
        np.testing.assert_allclose(mass.cumsum(0), below[first], atol=2e-3)
        assert float(below[-1]) == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "drift", "expected"),
    [
        (lambda counts: counts, None, Counts),
        (lambda counts: counts - 1e-6, None, Counts),
        (lambda counts: 0 * counts, None, Counts),
        (lambda counts: counts - 1, None, Gaussian),
        (lambda counts: counts * 1e-9, None, Gaussian),
        (lambda counts: counts + 10_000, None, Gaussian),
        (lambda counts: counts / 2, "exponential", Gaussian),
        (lambda counts: counts % 2, "logistic", Binary),
        (lambda counts: counts / 100, "logistic", Gaussian),
        (lambda counts: torch.stack([counts, counts / 3]), None, Mixed),
    ],
)
def test_a_response_gets_its_family(change, drift, expected, rng):
    counts = torch.from_numpy(rng.poisson(2, 300)).double()
    assert type(family_of(change(counts), READY_DRIFTS[drift])) is expected
