"""A study to run in other processes: `study_script.py FOLDER [chunks after which to hang]`."""

import os
import sys
import time
from pathlib import Path

import torch

import torchsparse_ts as ts


def study(size, generator, lag):
    counts = ts.simulate.inar([lag], 1.0, 200, batch=(size,), burn_in=10, generator=generator)
    return {"coef": ts.two_step(*ts.lagged(counts, 3)).coef, "process": [os.getpid()] * size}


def run(function=study, **options):
    return ts.monte_carlo(function, 11, settings={"lag": 0.5}, chunk_size=2, seed=7, device="cpu", **options)


if __name__ == "__main__":
    torch.set_num_threads(1)
    folder, real_study = Path(sys.argv[1]), study

    def study(size, generator, lag):
        if len(sys.argv) > 2 and len(list(folder.glob("chunk-*"))) == int(sys.argv[2]):
            print("hanging", flush=True)
            time.sleep(600)
        return real_study(size, generator, lag)

    torch.save(run(study, out=folder), folder / f"result-{os.environ.get('RANK')}.pt")
