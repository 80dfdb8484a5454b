"""Open a saved model."""

import os
from typing import Any

from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.models.autoregression import Autoregression
from torchsparse_ts.models.diffusion import Diffusion
from torchsparse_ts.models.hawkes import Hawkes
from torchsparse_ts.models.inar import INAR
from torchsparse_ts.models.ornstein_uhlenbeck import OrnsteinUhlenbeck
from torchsparse_ts.models.regressor import TwoStepRegressor
from torchsparse_ts.models.sparse_pca import SparsePCA
from torchsparse_ts.storage import archive

KINDS = Autoregression, Diffusion, Hawkes, INAR, OrnsteinUhlenbeck, SparsePCA, TwoStepRegressor


@with_autograd
def load(path: str | os.PathLike, **functions: Any) -> Any:
    """The fitted estimator that `save` wrote to `path`. No code in the file runs.

    Pass any `drift`, `basis`, `blocks`, `loss`, `variance` or `self_weight` of your own again, by that name.
    A drift, a basis or a block that does not give the saved means is refused, and so is a damaged or
    newer file. In the release that saved it, a model gives the same tables and forecasts. A pickle works too,
    but only in that release.

    Notes
    -----
    The file is a NumPy archive with no pickle. Its array `model.json` is UTF-8 JSON with the `format`, the
    `model`'s name and the `content`: the settings, the data, and what was found and fitted. A value that JSON
    lacks is `{"kind": ..., "of": ...}`, where the kind `array` names another array of the archive. Format 2
    holds all that a fit decided. Format 1, of release 0.2, is completed on loading by that release's rules.
    """
    saved = archive.read(path, functions)
    kind = {each.__name__: each for each in KINDS}[saved.model]
    return kind(**saved.settings)._restore(saved.fit)
