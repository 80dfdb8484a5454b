"""The file of a saved model: a NumPy archive of plain arrays, one of which is JSON. It holds no pickle."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchsparse_ts.blocks.basis import Polynomial, Splines
from torchsparse_ts.data.files import write_whole
from torchsparse_ts.data.foreign import as_pandas
from torchsparse_ts.estimation.laws.own_loss import Quantile
from torchsparse_ts.estimation.variances.models import KernelVariance
from torchsparse_ts.storage import format_1
from torchsparse_ts.storage.plain import plain, restored

FORMAT = 2
# The library's own functions are stored by their fields.
READY = {kind.__name__: kind for kind in (Polynomial, Splines, KernelVariance, Quantile)}


@dataclass(frozen=True)
class Saved:
    """An estimator's class by name, its parameters, and what it stores of its fit."""

    model: str
    settings: dict[str, Any]
    fit: dict[str, Any]


def write(path: str | os.PathLike, saved: Saved) -> None:
    """Write the `saved` model to `path`, unless it could not be read back."""
    arrays: dict[str, Any] = {}
    content = plain(_sorted_settings(saved.settings) | {"fit": saved.fit}, arrays)
    text = json.dumps({"format": FORMAT, "model": saved.model, "content": content}, allow_nan=False)
    try:
        restored(json.loads(text)["content"], arrays)
    except Exception as error:  # pandas can refuse a label in any way.
        raise ValueError(
            f"{path} was not written, since its labels could not be read back: {error}"
        ) from error
    arrays["model.json"] = np.frombuffer(text.encode(), np.uint8)
    write_whole(Path(path), lambda file: np.savez(file, **arrays))


def read(path: str | os.PathLike, functions: dict[str, Any]) -> Saved:
    """The model at `path` in the present format, with the user's `functions` among its settings."""
    with Path(path).open("rb") as file:
        try:
            with np.load(file) as archive:
                record = json.loads(archive["model.json"].tobytes())
                content = restored(record["content"], archive) if record["format"] <= FORMAT else None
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
    settings = content["settings"] | ready | functions
    fit = content["fit"]
    if record["format"] == 1:
        settings, fit = format_1.migrated(record["model"], settings, fit)
    return Saved(record["model"], settings, fit)


def _sorted_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The `settings` in three parts: plain values, the library's functions, and the names of the user's."""
    values = {}
    ready = {}
    functions = []
    for name, value in settings.items():
        if type(value) in READY.values():
            ready[name] = [type(value).__name__, asdict(value)]
        elif callable(value) or (name == "blocks" and value):
            functions.append(name)
        elif isinstance(value, torch.device):
            values[name] = str(value)
        else:
            values[name] = value.toarray() if hasattr(value, "toarray") else as_pandas(value)
    return {"settings": values, "ready": ready, "functions": functions}
