"""Count networks with shared coefficients: coverage of those, and the links on top."""

import numpy as np

import torchsparse_ts as ts
from experiments import common
from experiments.two_step.coupled import f1

SERIES, WEEKS, BURN_IN, SIZE, LINK = 40, 400, 52, 5.0, 0.4
SHARED = {"own lag 1": 0.3, "own lag 2": 0.1, "neighbours lag 1": 0.15, "total lag 1": 0.1}
NEIGHBOURS = np.roll(np.eye(SERIES), 1, 1) + np.roll(np.eye(SERIES), -1, 1)
LINKS = np.zeros((SERIES, SERIES), dtype=bool)
LINKS[np.arange(0, 40, 8), (np.arange(0, 40, 8) + 13) % SERIES] = True


def network(rng: np.random.Generator, effect: np.ndarray | float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Negative binomial counts on a ring, and their exposure. `effect` adds to the log of the background."""
    exposure, counts = rng.uniform(1, 3, SERIES), np.zeros((BURN_IN + WEEKS, SERIES))
    season = 0.7 * np.sin(2 * np.pi * np.arange(len(counts)) / 52)[:, None]
    background = exposure * np.exp(season + np.pad(effect + counts[BURN_IN:], ((BURN_IN, 0), (0, 0))))
    own, older, near, total = SHARED.values()
    first = own * np.eye(SERIES) + near * NEIGHBOURS / 2 + total * exposure[:, None] / exposure.sum()
    for now in range(2, len(counts)):
        mean = background[now] + (first + LINK * LINKS) @ counts[now - 1] + older * counts[now - 2]
        counts[now] = rng.negative_binomial(SIZE, SIZE / (SIZE + mean))
    return counts[BURN_IN:], exposure


def study(rng: np.random.Generator) -> dict[str, float]:
    counts, exposure = network(rng)
    model = ts.INAR(2, shared=True, neighbours=NEIGHBOURS).fit(counts, exposure=exposure)
    bounds = model.conf_int(terms=list(SHARED)).to_numpy()
    covered = {
        name: low <= true <= high for (name, true), (low, high) in zip(SHARED.items(), bounds, strict=True)
    }
    return covered | {
        "F1": f1(model.support_, np.stack([LINKS, LINKS & False])),
        "season found": "season" in model.background_["kind"].tolist(),
    }


def main(argv: list[str] | None = None) -> None:
    common.tabulate_studies({"ring": study}, "districts", __doc__, 1000, argv)


if __name__ == "__main__":
    main()
