import numpy as np
import pytest
import torch
from scipy import stats

from torchsparse_ts.simulate.var import spiked_var

LEADING = torch.tensor([3.0, 4, 0, 0], dtype=torch.float64)


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("innovations", ["gaussian", "weibull"])
@pytest.mark.parametrize("row", [0, 4])
def test_every_row_has_the_stationary_covariance(innovations, row):
    x = spiked_var(LEADING, 0.8, 5, innovations=innovations, batch=(100_000,), generator=seeded())[:, row]
    values, vectors = np.linalg.eigh(x.T @ x / len(x))
    np.testing.assert_allclose(values[::-1], 1 / (1 - 0.8 ** (2 * np.arange(1, 5))), rtol=0.1)
    np.testing.assert_allclose(abs(vectors[:, -1]), LEADING / 5, atol=0.05)


def test_least_squares_recovers_the_transition_matrix():
    x = spiked_var(LEADING, 0.8, 50, batch=(1000,), generator=seeded()).numpy()
    transition = np.linalg.lstsq(x[:, :-1].reshape(-1, 4), x[:, 1:].reshape(-1, 4))[0]
    np.testing.assert_allclose(np.linalg.eigvalsh(transition)[::-1], 0.8 ** np.arange(1, 5), atol=0.02)
    np.testing.assert_allclose(transition @ LEADING.numpy(), 0.8 * LEADING, atol=0.1)


def test_weibull_innovations_have_the_two_sided_law():
    x = spiked_var(LEADING, 0, 2000, innovations="weibull", generator=seeded())
    assert stats.kstest(x.flatten(), stats.dweibull(0.5, scale=24**-0.5).cdf).pvalue > 0.01


def test_it_is_seeded_and_in_float64():
    leading, state = LEADING.float(), torch.get_rng_state()
    first, second = (spiked_var(leading, 0.5, 6, batch=(2, 3), generator=seeded()) for _ in range(2))
    assert (first.shape, first.dtype) == ((2, 3, 6, 4), torch.float64)
    assert torch.equal(first, second)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"nu": 1}, "stationary"),
        ({"leading": [0, 0]}, "leading"),
        ({"n": 0}, "n must"),
        ({"innovations": "t"}, "'t'"),
    ],
)
def test_bad_arguments_are_named(change, cause):
    with pytest.raises(ValueError, match=cause):
        spiked_var(**{"leading": LEADING, "nu": 0.5, "n": 5} | change)
