"""The file of a saved model: a NumPy archive of plain arrays, one of which is JSON. It holds no pickle."""

import json
import os
from copy import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from torchsparse_ts.data.files import write_whole
from torchsparse_ts.data.plain import plain, restored
from torchsparse_ts.design.basis import Polynomial
from torchsparse_ts.estimation.variances.models import KernelVariance

FORMAT = 1
READY = {kind.__name__: kind for kind in (Polynomial, KernelVariance)}


def settings_of(estimator: BaseEstimator) -> dict[str, Any]:
    """Its parameters as they are now, which `set_params` may change after the fit."""
    return {
        name: value if callable(value) else copy(value) for name, value in estimator.get_params(False).items()
    }


def save(self: Any, path: str | os.PathLike) -> None:
    """Write the settings, data and coefficients to one file, which `ts.load` opens in every later release.

    Functions of your own, such as a drift, are not stored: pass them to `load` again.
    """
    check_is_fitted(self)
    settings, ready, functions = {}, {}, []
    for name, value in self._fitted_settings.items():
        if type(value) in READY.values():
            ready[name] = [type(value).__name__, asdict(value)]
        elif callable(value):
            functions.append(name)
        else:
            value = value.toarray() if hasattr(value, "toarray") else value
            settings[name] = str(value) if isinstance(value, torch.device) else value
    kind = next(each for each in type(self).__mro__ if each.__module__.startswith("torchsparse_ts."))
    arrays: dict[str, Any] = {}
    content = plain(
        {"settings": settings, "ready": ready, "functions": functions, "fit": self._stored()}, arrays
    )
    record = json.dumps({"format": FORMAT, "model": kind.__name__, "content": content}, allow_nan=False)
    arrays["model.json"] = np.frombuffer(record.encode(), np.uint8)
    write_whole(Path(path), lambda file: np.savez(file, **arrays))


def read(path: str | os.PathLike, functions: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """The estimator's name, its settings with the user's `functions`, and what it stored of its fit."""
    with Path(path).open("rb") as file:
        try:
            with np.load(file) as archive:
                record = json.loads(archive["model.json"].tobytes())
                newer = record["format"] > FORMAT
                content = None if newer else restored(record["content"], archive)
        except Exception as error:  # A damaged archive can fail in any way.
            raise ValueError(f"{path} is damaged, or is no saved model.") from error
    if content is None:
        raise ValueError(
            f"{path} has format {record['format']}, and this release reads up to {FORMAT}. Upgrade it."
        )
    if set(functions) != set(content["functions"]):
        wanted = "".join(f", {name}=..." for name in content["functions"])
        raise ValueError(f"Functions of your own are not saved. Open {path} with load(path{wanted}).")
    ready = {name: READY[kind](**fields) for name, (kind, fields) in content["ready"].items()}
    return record["model"], content["settings"] | ready | functions, content["fit"]
