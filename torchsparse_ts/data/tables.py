"""From what a user hands over to a labelled table of numbers, or an error that names the cause."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from torchsparse_ts.data.foreign import as_pandas, as_timed

MAX_LISTED_NAMES = 5
# Fits take fourth and fifth powers of the data, which must stay within the range of float64.
LARGEST_SIZE = 1e60


def as_table(
    data: Any, name: str, *, allow_missing: bool = False, allow_1d: bool = False, min_rows: int = 1
) -> pd.DataFrame:
    """Return `data` as a float64 DataFrame with the user's labels, or with positions if it has none."""
    data = as_pandas(data)
    if isinstance(data, torch.Tensor):
        data = data.detach().cpu().double().numpy()
    if allow_1d and isinstance(data, pd.Series):
        data = data.to_frame()
    index = columns = None
    if isinstance(data, pd.DataFrame):
        index = data.index
        columns = data.columns
        refuse_unsplit(data, name)
        data = _frame_values(data, name)
    elif np.ma.isMaskedArray(data):
        data = np.ma.filled(data.astype(np.float64), np.nan)
    values = check_array(
        data,
        dtype=np.float64,
        ensure_all_finite=False,
        ensure_2d=not allow_1d,
        ensure_min_samples=min_rows,
        input_name=name,
    )
    table = pd.DataFrame(values, index=index, columns=columns, copy=False)
    values = table.to_numpy()
    refuse_cells(table, np.isinf(values), name, "infinity is not allowed")
    if not allow_missing:
        refuse_cells(table, np.isnan(values), name, "drop or fill missing values (NaN) first")
    return table


def features_seen(table: pd.DataFrame, labelled: bool) -> dict[str, Any]:
    """What an estimator records of its columns, for scikit-learn and, if the user `labelled` them, for us."""
    validate_data(record := BaseEstimator(), table, skip_check_array=True)
    return vars(record) | {"_fitted_columns": table.columns if labelled else None}


def as_features(fitted: BaseEstimator, X: Any, allow_missing: bool = False) -> pd.DataFrame:
    """`as_table` for an `X` that must have the columns which `features_seen` recorded."""
    check_is_fitted(fitted)
    X = as_timed(X)
    if isinstance(X, pd.DataFrame) and fitted._fitted_columns is not None:
        require_columns(X.columns, fitted._fitted_columns, "X")
    return validate_data(
        fitted, as_table(X, "X", allow_missing=allow_missing), reset=False, skip_check_array=True
    )


def column_names(table: pd.DataFrame, prefix: str = "x") -> list[str]:
    """The user's column names as text, or x0, x1, ... for columns that only have positions."""
    if table.columns.equals(pd.RangeIndex(table.shape[1])):
        return [f"{prefix}{position}" for position in table.columns]
    return [str(label) for label in table.columns]


def require_columns(given: pd.Index, fitted: pd.Index, name: str) -> None:
    """Refuse columns that differ from those seen in `fit`, naming the differences."""
    if given.equals(fitted):
        return
    differences = {"missing": fitted.difference(given), "unseen": given.difference(fitted)}
    if len(given) == len(fitted) and all(labels.empty for labels in differences.values()):
        differences = {"out of order": given[given != fitted]}
    causes = "; ".join(f"{kind}: {listed(labels)}" for kind, labels in differences.items() if len(labels))
    raise ValueError(f"The columns of {name} differ from those seen in fit ({causes or 'repeated names'}).")


def require_same_order(**pair: Any) -> None:
    """Refuse two pandas objects that have the same row labels in different orders."""
    first, second = (
        part.index if isinstance(part, pd.Series | pd.DataFrame) else None for part in pair.values()
    )
    if first is None or second is None or first.equals(second) or len(first) != len(second):
        return
    if first.isin(second).all() and second.isin(first).all():
        raise ValueError(
            f"{' and '.join(pair)} have the same index in different orders. Sort both alike, or pass "
            "arrays to pair them row for row."
        )


def refuse_cells(table: pd.DataFrame, bad: np.ndarray, name: str, remedy: str) -> None:
    """Raise an error that points at the first cell marked in `bad`, if there is one."""
    if bad.any():
        row, column = np.unravel_index(bad.argmax(), bad.shape)
        value = table.iat[row, column]
        shown = repr(value) if isinstance(value, str) else value
        raise ValueError(
            f"{name} has {shown} in column '{table.columns[column]}', row {table.index[row]}: {remedy}."
        )


def listed(labels: Sequence[Any] | pd.Index) -> str:
    shown = ", ".join(f"'{label}'" for label in labels[:MAX_LISTED_NAMES])
    rest = len(labels) - MAX_LISTED_NAMES
    return shown if rest <= 0 else f"{shown} and {rest} more"


def as_tensor(table: pd.DataFrame | np.ndarray) -> torch.Tensor:
    """A float64 copy, so that a fit neither changes nor depends on the user's array."""
    # Asked for a copy, pandas 2.2 gives a view.
    return torch.from_numpy(np.asarray(table, dtype=np.float64).copy(order="C"))


def refuse_extreme_units(table: pd.DataFrame, name: str) -> None:
    """Refuse a column whose unit is too large or small to fit. A few huge cells may be codes, and pass."""
    values = table.to_numpy()
    largest = np.fmax(np.fmax.reduce(values), -np.fmin.reduce(values))
    extreme = (largest > 0) & (largest < 1 / LARGEST_SIZE)
    for column in np.flatnonzero(largest > LARGEST_SIZE):
        sizes = np.abs(values[:, column])
        extreme[column] = np.median(sizes[sizes > 0]) > LARGEST_SIZE
    if extreme.any():
        column = extreme.argmax()
        raise ValueError(
            f"Column '{table.columns[column]}' of {name} has values of size {largest[column]:.0e}. Rescale "
            f"it to between {1 / LARGEST_SIZE:.0e} and {LARGEST_SIZE:.0e}."
        )


def refuse_unsplit(frame: Any, name: str) -> None:
    """Refuse a table that was read with the wrong separator, and so has its whole header in one label."""
    if not isinstance(frame, pd.DataFrame) or frame.shape[1] > 1 or not len(frame):
        return
    header = ",".join(str(label) for label in [*frame.index.names, *frame.columns] if label is not None)
    first_row = ",".join(map(str, [*frame.index[:1].to_frame().iloc[0], *frame.iloc[0]]))
    for separator in ";\t|":
        if separator in header and separator in first_row:
            # pandas has split each number at its decimal comma, if it has one.
            decimal = " and decimal=','" if re.search(rf"\{separator}-?\d+,\d", first_row) else ""
            raise ValueError(
                f"The columns of {name} were not split: read its file with sep={separator!r}{decimal}."
            )
    has_numbers = any(dtype.kind in "biuf" for dtype in frame.dtypes)
    if " " in header.strip() and not has_numbers and re.search(r"\s-?[\d.]+\s*$", first_row):
        raise ValueError(rf"The columns of {name} were not split: read its file with sep=r'\s+'.")


def _frame_values(frame: pd.DataFrame, name: str) -> np.ndarray:
    """The cells of a `frame` as float64. One that is no real number is refused."""
    if frame.columns.has_duplicates:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise ValueError(f"{name} has more than one column named {listed(repeated)}.")
    others = frame.columns[[dtype.kind not in "biuf" for dtype in frame.dtypes]]
    if len(others):
        frame = frame.copy()
    for label in others:
        cells = frame[label].astype(object)
        numbers = pd.to_numeric(cells.where(cells.notna(), np.nan), errors="coerce")
        wrong = cells.notna() & (numbers.isna() | (numbers.dtype.kind == "c"))
        remedy = "only real numbers are allowed; correct the cell, drop the column or make it the index"
        if wrong.any() and cells[wrong].astype(str).str.fullmatch(r"\s*-?[\d.]+,[\d,.]+\s*").all():
            remedy = "read its file with decimal=',' or thousands=',', and with the sep that it uses"
        refuse_cells(frame[[label]], wrong.to_numpy()[:, None], name, remedy)
        frame[label] = numbers
    return frame.to_numpy(dtype=np.float64, na_value=np.nan)


def position_of(series: Any, labels: pd.Index, whole: str) -> Any:
    """The position of the `series` that a user picked among the `labels`. None will do for a lone one."""
    if series not in labels and (series is not None or len(labels) > 1):
        raise ValueError(f"Pass series=, such as {labels.tolist()[0]!r}, to pick one of the {whole}.")
    return 0 if series is None else labels.get_loc(series)
