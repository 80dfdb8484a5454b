"""What every estimator shares: results that are set in one assignment, and `save`."""

import os
from collections.abc import Callable
from copy import copy
from functools import wraps
from inspect import isfunction
from typing import Any, Self

import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.linalg.autograd import with_autograd
from torchsparse_ts.linalg.devices import GPU_IS_FULL
from torchsparse_ts.results.warning import warn
from torchsparse_ts.storage import archive
from torchsparse_ts.storage.fits import Stored


def _or_on_the_cpu(method: Callable[..., Any]) -> Callable[..., Any]:
    """Run the `method` of a fitted model again on the CPU, if a GPU that nobody asked for has filled up."""

    @wraps(method)
    def wrapped(model: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(model, *args, **kwargs)
        except torch.OutOfMemoryError:
            if model.device is not None or GPU_IS_FULL.get():
                raise
        warn(f"The GPU is out of memory, so {method.__name__}() runs on the CPU.", UserWarning)
        token = GPU_IS_FULL.set(True)
        try:
            return method(model, *args, **kwargs)
        finally:
            GPU_IS_FULL.reset(token)

    return wrapped


class Estimator(BaseEstimator):
    """A scikit-learn estimator that can be saved, and whose fit succeeds or fails as a whole."""

    def __init_subclass__(cls, **options: Any) -> None:
        """Every public method is shielded from the caller's global settings of torch, and from a full GPU."""
        super().__init_subclass__(**options)
        for name, member in list(vars(cls).items()):
            if isfunction(member) and not name.startswith("_"):
                setattr(cls, name, with_autograd(member if name == "fit" else _or_on_the_cpu(member)))

    def save(self, path: str | os.PathLike) -> None:
        """Write the settings, data and coefficients to one file, which every later `ts.load` opens.

        The file is written whole or not at all. A link is followed, and a file that is replaced keeps its
        permissions. It holds the fitted data too, so share it as you would those. Functions of your own, such
        as a drift, are not stored: pass them to `load` again.
        """
        check_is_fitted(self)
        kind = next(each for each in type(self).__mro__ if each.__module__.startswith("torchsparse_ts."))
        archive.write(path, archive.Saved(kind.__name__, self._fitted_settings, self._stored()))

    def _stored(self) -> Stored:
        raise NotImplementedError

    def _restore(self, stored: Stored) -> Self:
        """Become the fit that was `stored`, with no warning: the summary keeps those."""
        raise NotImplementedError

    def _replace_results(self, attributes: dict[str, Any]) -> Self:
        """Take these fitted `attributes` in one assignment, so that a failed fit leaves the last whole."""
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        # `set_params` may change the parameters after the fit.
        settings = {
            name: value if callable(value) else copy(value) for name, value in self.get_params(False).items()
        }
        self.__dict__ = kept | attributes | {"_fitted_settings": settings}
        return self
