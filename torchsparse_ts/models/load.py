"""Open a saved model."""

import os
import warnings
from typing import Any

from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.models import archive
from torchsparse_ts.models.autoregression import Autoregression
from torchsparse_ts.models.diffusion import Diffusion
from torchsparse_ts.models.hawkes import Hawkes
from torchsparse_ts.models.inar import INAR
from torchsparse_ts.models.ornstein_uhlenbeck import OrnsteinUhlenbeck
from torchsparse_ts.models.regressor import TwoStepRegressor
from torchsparse_ts.models.sparse_pca import SparsePCA

KINDS = Autoregression, Diffusion, Hawkes, INAR, OrnsteinUhlenbeck, SparsePCA, TwoStepRegressor


@with_autograd
def load(path: str | os.PathLike, **functions: Any) -> Any:
    """The fitted estimator that `save` wrote to `path`. No code in the file runs.

    Pass any `drift`, `basis`, `variance` or `self_weight` function of your own again, by that name. A drift
    or a basis that does not give the saved means is refused.
    """
    name, settings, stored = archive.read(path, functions)
    model = {kind.__name__: kind for kind in KINDS}[name](**settings)
    with warnings.catch_warnings(action="ignore"):  # The fit gave its warnings, and the summary keeps them.
        return model._restore(stored)
