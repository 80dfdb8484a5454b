"""The peer: the Dantzig path by HiGHS, on one thread, in the two ways that suit it best.

The programme is min 1ᵀ(θ⁺ + θ⁻) subject to b − λ ≤ A(θ⁺ − θ⁻) ≤ b + λ and θ± ≥ 0. A new λ changes only
the bounds of the rows, so the dual simplex method restarts from the last basis.
"""

import highspy
import numpy as np

TOLERANCE = 1e-6
# Violated rows, and columns, added in one round. Of 10, 30, 100 and 300 this was the fastest.
ADDED_PER_ROUND = 100
# Presolve and scaling only cost time on a dense correlation matrix.
TUNED = {"presolve": "off", "simplex_scale_strategy": 0}


def full_path(
    X: np.ndarray, y: np.ndarray, lams: np.ndarray, gram: np.ndarray | None, settings: dict
) -> np.ndarray:
    """The whole programme, warm-started along the path. Returns θ, (L, p)."""
    n, p = X.shape
    A, b = X.T @ X / n if gram is None else gram, X.T @ y / n
    model = _model(settings)
    _add_columns(model, np.zeros((0, p)))
    _add_rows(model, A, b, lams[0])
    return np.array([_solve(model, b, lam)[0] for lam in lams])


def generated_path(
    X: np.ndarray, y: np.ndarray, lams: np.ndarray, gram: np.ndarray | None, settings: dict
) -> np.ndarray:
    """Constraint and column generation, warm-started along the path. Returns θ, (L, p)."""
    n, p = X.shape
    b = X.T @ y / n
    model, path = _model(settings), np.zeros((len(lams), p))
    rows = columns = np.zeros(0, dtype=int)
    residual, price = b, np.zeros(p)

    def block(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return X[:, left].T @ X[:, right] / n if gram is None else gram[np.ix_(left, right)]

    for level, lam in enumerate(lams):
        solved = False
        while True:
            new_rows = _worst(np.abs(residual) / lam, rows)
            # A row brings its own column, which keeps the restricted programme feasible.
            new_columns = np.union1d(_worst(np.abs(price), columns), np.setdiff1d(new_rows, columns))
            if not (len(new_rows) or len(new_columns)) and (solved or not len(rows)):
                break
            _add_columns(model, block(rows, new_columns))
            columns = np.concatenate([columns, new_columns])
            _add_rows(model, block(new_rows, columns), b[new_rows], lam)
            rows = np.concatenate([rows, new_rows])
            path[level, columns], dual = _solve(model, b[rows], lam)
            if gram is None:
                image, price = np.stack([X[:, columns] @ path[level, columns], X[:, rows] @ dual]) @ X / n
            else:
                image, price = gram @ path[level], dual @ gram[rows]
            residual, solved = b - image, True
    return path


def _worst(ratio: np.ndarray, present: np.ndarray) -> np.ndarray:
    ratio[present] = 0
    violated = np.flatnonzero(ratio > 1 + TOLERANCE)
    return violated[np.argsort(-ratio[violated])[:ADDED_PER_ROUND]]


def _model(settings: dict) -> highspy.Highs:
    model = highspy.Highs()
    for option, value in {
        "output_flag": False,
        "threads": 1,
        "primal_feasibility_tolerance": 1e-9,
        **settings,
    }.items():
        model.setOptionValue(option, value)
    return model


def _split(block: np.ndarray) -> np.ndarray:
    """Columns for θ⁺ and θ⁻, side by side."""
    return np.stack([block, -block], -1).reshape(len(block), 2 * block.shape[1])


def _compressed(dense: np.ndarray) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    count, length = dense.shape
    starts, indices = np.arange(count) * length, np.tile(np.arange(length), count)
    return dense.size, starts.astype(np.int32), indices.astype(np.int32), dense.ravel()


def _add_columns(model: highspy.Highs, block: np.ndarray) -> None:
    ones = np.ones(2 * block.shape[1])
    if len(ones):
        model.addCols(len(ones), ones, 0 * ones, highspy.kHighsInf * ones, *_compressed(_split(block).T))


def _add_rows(model: highspy.Highs, block: np.ndarray, b: np.ndarray, lam: float) -> None:
    if len(b):
        model.addRows(len(b), b - lam, b + lam, *_compressed(_split(block)))


def _solve(model: highspy.Highs, b: np.ndarray, lam: float) -> tuple[np.ndarray, np.ndarray]:
    model.changeRowsBounds(len(b), np.arange(len(b), dtype=np.int32), b - lam, b + lam)
    model.run()
    solution = model.getSolution()
    parts = np.asarray(solution.col_value)
    return parts[::2] - parts[1::2], np.asarray(solution.row_dual)
