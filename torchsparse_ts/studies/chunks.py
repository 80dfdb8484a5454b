"""A study's folder: `settings.json`, the study's checksums, and a NumPy archive for each finished chunk."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from operator import methodcaller
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from torchsparse_ts.data.files import write_whole
from torchsparse_ts.studies import checksums

FORMAT = 1
Results = dict[str, Tensor]


class ChunkFolder:
    """The folder of the study that its settings describe. Another study's is refused."""

    def __init__(self, path: str | os.PathLike, settings: dict[str, Any]) -> None:
        """Create the folder with its `settings`, or check them against those that it holds."""
        self.path = Path(path)
        text = json.dumps({"format": FORMAT, **settings}, indent=1)
        self.path.mkdir(parents=True, exist_ok=True)
        record = self.path / "settings.json"
        has_chunks = any(self.path.glob("chunk-*.npz"))
        if not record.exists():
            if has_chunks:
                raise ValueError(f"{self.path} holds chunks but no settings.json; choose another folder.")
            write_whole(record, lambda file: file.write(text.encode()))
        stored = _settings_in(record)
        wanted = json.loads(text)
        if stored.get("format") != FORMAT:
            raise ValueError(
                f"{record} has format {stored.get('format')}; this release reads format {FORMAT}."
            )
        differences = [
            f"{name} was {stored.get(name)!r} and is now {wanted.get(name)!r}"
            for name in stored | wanted
            if name != "replications"  # A study may grow, since a chunk's seed depends on its number alone.
            and json.dumps(stored.get(name), sort_keys=True) != json.dumps(wanted.get(name), sort_keys=True)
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
        marks = {
            self.path / "study.sha256": checksums.of_pickle(study).encode(),
            self.path / "sources.sha256": checksums.of_sources(study).encode(),
        }
        changed = [
            record for record, mark in marks.items() if record.exists() and record.read_bytes() != mark
        ]
        if changed and not agrees():
            raise ValueError(
                f"{self.path} holds the results of another study: this one does not reproduce them. Choose "
                "another folder. If it is the same, and its results vary between runs, delete "
                f"{' and '.join(record.name for record in changed)}."
            )
        for record, mark in marks.items():
            write_whole(record, methodcaller("write", mark))

    def write(self, number: int, results: Results) -> None:
        # The prefix keeps a result called "file" from being taken for an argument of savez.
        arrays: dict[str, Any] = {f"result:{name}": values.numpy() for name, values in results.items()}
        write_whole(self.path / f"chunk-{number:06d}.npz", lambda file: np.savez(file, **arrays))


def _settings_in(record: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(record.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(
            f"{record} is damaged ({error}), so the chunks beside it cannot be matched to a run. Restore it, "
            "or choose another folder."
        ) from None
