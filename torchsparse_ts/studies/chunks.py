"""A study's folder: `settings.json`, the study's checksum, and a NumPy archive for each finished chunk."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import PicklingError
from typing import Any
from zipfile import BadZipFile

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.data.files import write_whole

FORMAT = 1
Results = dict[str, Tensor]


class ChunkFolder:
    """Opens or starts the folder of the run that `settings` describe, and refuses any other run's."""

    def __init__(self, path: str | os.PathLike, settings: dict[str, Any]) -> None:
        self.path, text = Path(path), json.dumps({"format": FORMAT, **settings}, indent=1)
        self.path.mkdir(parents=True, exist_ok=True)
        record, has_chunks = self.path / "settings.json", any(self.path.glob("chunk-*.npz"))
        if not record.exists():
            if has_chunks:
                raise ValueError(f"{self.path} holds chunks but no settings.json; choose another folder.")
            write_whole(record, lambda file: file.write(text.encode()))
        stored, wanted = json.loads(record.read_bytes()), json.loads(text)
        if stored.get("format") != FORMAT:
            raise ValueError(
                f"{record} has format {stored.get('format')}; this release reads format {FORMAT}."
            )
        differences = [
            f"{name} was {stored.get(name)!r} and is now {wanted.get(name)!r}"
            for name in stored | wanted
            if json.dumps(stored.get(name), sort_keys=True) != json.dumps(wanted.get(name), sort_keys=True)
        ]
        if differences:
            raise ValueError(
                f"{self.path} holds another run: {'; '.join(differences)}. Choose another folder."
            )

    def read(self) -> dict[int, Results]:
        """The whole chunks. One that was damaged is left to be computed again."""
        chunks = {}
        for path in self.path.glob("chunk-*.npz"):
            if number := re.fullmatch(r"chunk-(\d+)", path.stem):
                with (
                    suppress(BadZipFile, EOFError, ValueError),
                    path.open("rb") as file,
                    np.load(file) as archive,
                ):
                    chunks[int(number[1])] = {
                        name.removeprefix("result:"): torch.from_numpy(archive[name]) for name in archive
                    }
        return chunks

    def claim(self, study: Callable[..., Any], agrees: Callable[[], bool]) -> None:
        """Record which study this is. If another wrote the chunks, this one's results must agree."""
        record = self.path / "study.sha256"
        try:
            mark = hashlib.sha256(cloudpickle.dumps(study)).hexdigest().encode()
        except (TypeError, RuntimeError, PicklingError):
            mark = uuid.uuid4().hex.encode()
        if record.exists() and record.read_bytes() != mark and not agrees():
            raise ValueError(
                f"{self.path} holds the results of another study: this one does not reproduce them. Choose "
                f"another folder. If it is the same, and its results vary between runs, delete {record.name}."
            )
        write_whole(record, lambda file: file.write(mark))

    def write(self, number: int, results: Results) -> None:
        # The prefix keeps a result called "file" from being taken for an argument of savez.
        arrays: dict[str, Any] = {f"result:{name}": values.numpy() for name, values in results.items()}
        write_whole(self.path / f"chunk-{number:06d}.npz", lambda file: np.savez(file, **arrays))
