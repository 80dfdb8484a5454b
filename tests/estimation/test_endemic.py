import pytest
import torch

from torchsparse_ts.estimation.objectives.endemic import Endemic


@pytest.mark.parametrize("scales", [0.0, torch.tensor([1.0, 0.0]).double()])
def test_the_score_is_the_slope_of_the_negative_binomial_loss(generator, scales):
    def uniform(*shape):
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    objective = Endemic(
        columns=torch.cat([5 * uniform(3, 3, 50), uniform(3, 1, 50), torch.ones(3, 1, 50).double()], 1),
        term=torch.arange(5).repeat(3, 1),
        q=2,
        exposure=1 + uniform(3, 50),
        response=torch.poisson(8 * uniform(3, 50), generator),
        frequency=torch.ones(3, 50).double(),
        size=2.0,
        scales=scales,
    )
    theta = 0.2 + uniform(5)
    _, score = objective.normal_equations(theta, objective.mean(theta), torch.arange(5))
    steps = 1e-6 * torch.eye(5).double()
    slopes = torch.cat([objective.loss(theta + step) - objective.loss(theta - step) for step in steps]) / 2e-6
    torch.testing.assert_close(score, -slopes, rtol=1e-5, atol=1e-6)
