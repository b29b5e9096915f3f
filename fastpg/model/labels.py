"""Turning columns of labels into indices."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fastpg.arguments import shown
from fastpg.arrays import IntArray
from fastpg.errors import ModelError


def label_column(name: str, column: Any) -> Any:
    """An array of integers, or else a list of Python objects."""
    if isinstance(column, str | bytes | dict | set) or np.isscalar(column) or column is None:
        raise ModelError(f"{name} must be a column of labels, not {shown(column)}.")
    if hasattr(column, "__array__") and (array := np.asarray(column)).ndim == 1:
        return array if array.dtype.kind == "i" else array.tolist()
    try:
        return [x.item() if isinstance(x, np.generic) else x for x in column]
    except TypeError:
        raise ModelError(f"{name} must be a column of labels, not {shown(column)}.") from None


def encode(**columns: Any) -> tuple[tuple[Hashable, ...], list[IntArray]]:
    """The sorted labels of these columns together, and each column as indices into them."""
    if all(isinstance(column, np.ndarray) for column in columns.values()):
        labels, codes = np.unique(np.concatenate(list(columns.values())), return_inverse=True)
        return tuple(labels.tolist()), list(codes.reshape(len(columns), -1))
    lists = {k: x.tolist() if isinstance(x, np.ndarray) else x for k, x in columns.items()}
    names = " and ".join(columns)
    try:
        distinct = set().union(*lists.values())
        for name, column in lists.items():
            if any(map(_is_missing, set(column))):
                row = next(i for i, label in enumerate(column) if _is_missing(label))
                raise ModelError(f"{name}[{row}] is missing ({column[row]}). Fill or drop the row.")
        ordered = tuple(sorted(distinct))
    except TypeError as error:
        raise ModelError(
            f"The labels in {names} must be hashable and of one sortable kind, "
            f"such as all text or all numbers: {error}."
        ) from None
    code = {label: i for i, label in enumerate(ordered)}
    return ordered, [np.array([code[x] for x in column], np.int64) for column in lists.values()]


def _is_missing(label: Any) -> bool:
    return label is None or (label == label) is not True


def find(name: str, labels: Sequence[Hashable], wanted: Any) -> list[int]:
    """The index of each wanted label."""
    code = {label: i for i, label in enumerate(labels)} if len(wanted) else {}
    for label in wanted:
        if not is_among(label, code):
            raise ModelError(
                f"{name} has {shown(label)}, which is no state. The states are {shown(labels)}."
            )
    return [code[label] for label in wanted]


def is_among(label: Any, labels: Any) -> bool:
    try:
        hash(label)
        return label in labels
    except (TypeError, ValueError):
        return False
