import pytest
import torch

import torchsparse_ts as ts

CALLS = {
    "inar": lambda **given: ts.simulate.inar([0.5], 1.0, 20, **given),
    "autoregression": lambda **given: ts.simulate.autoregression(lambda y, w: y @ w, [0.5], 1, 20, **given),
    "euler_maruyama": lambda **given: ts.simulate.euler_maruyama(lambda x, t: -x, 1.0, 20, 0.1, **given),
    "hawkes": lambda **given: ts.simulate.hawkes(1.0, 0.5, 10, **given)[0],
    "ornstein_uhlenbeck": lambda **given: ts.simulate.ornstein_uhlenbeck(-1.0, 20, 0.1, **given),
    "spiked_var": lambda **given: ts.simulate.spiked_var(torch.ones(4), 0.5, 20, **given),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_number_is_a_batch_of_so_many_paths(name):
    found, expected = (
        CALLS[name](batch=batch, generator=torch.Generator().manual_seed(0)) for batch in (3, (3,))
    )
    assert len(found) == 3
    torch.testing.assert_close(found, expected, equal_nan=True)
    with pytest.raises(ValueError, match="batch must be a number of paths"):
        CALLS[name](batch=2.5)
