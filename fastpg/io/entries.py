"""A sparse table that is written by entries with wildcards, of which the later ones win."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from fastpg.arrays import BoolArray, FloatArray, IntArray

ANY = -1


class Entries:
    """Cells are flat indices into `shape`. Wildcards are never expanded over a zero."""

    def __init__(self, shape: Sequence[int]) -> None:
        self.shape = tuple(shape)
        self._strides = [math.prod(shape[i + 1 :]) for i in range(len(shape))]
        self._single: list[float] = []  # the indices, the value and the rank of each in turn
        self._blocks: list[FloatArray] = []  # the same, in rows
        self._wildcards = [ANY] * len(shape)

    def set(self, where: list[int], value: float, token: int) -> None:
        """Axes past the end of `where` are wildcards too. Tokens give the order of the entries."""
        self._single += [*where, *self._wildcards[len(where) :], value, 2 * token]

    def set_block(
        self, where: list[int], places: Sequence[IntArray], values: FloatArray, token: int
    ) -> None:
        """Replace all that lies under `where` by these values, and by 0 elsewhere."""
        self.set(where, 0.0, token)
        rows = np.full((len(values), len(self.shape) + 2), float(ANY))
        for axis, index in enumerate([*where, *places]):
            rows[:, axis] = index
        rows[:, -2], rows[:, -1] = values, 2 * token + 1
        self._blocks.append(rows)

    @cached_property
    def _groups(self) -> list[tuple[BoolArray, IntArray, FloatArray, FloatArray]]:
        """For each set of fixed axes: the cells (0 along the others), their last values, ranks."""
        rows = np.vstack([np.reshape(self._single, (-1, len(self.shape) + 2)), *self._blocks])
        where, values, ranks = rows[:, :-2].astype(np.int64), rows[:, -2], rows[:, -1]
        fixed, cells = where != ANY, np.maximum(where, 0) @ self._strides
        kinds, groups = fixed @ 2 ** np.arange(len(self.shape)), []
        for kind in np.flatnonzero(np.bincount(kinds)):
            own = np.flatnonzero(kinds == kind)
            own = own[np.lexsort((ranks[own], cells[own]))]
            last = own[np.diff(cells[own], append=-1) != 0]
            groups.append((fixed[own[0]], cells[last], values[last], ranks[last]))
        return groups

    def _spans(self) -> Iterator[tuple[IntArray, list[tuple[int, int]]]]:
        for fixed, cells, values, _ in self._groups:
            free = [
                (n, step)
                for n, step, f in zip(self.shape, self._strides, fixed, strict=True)
                if not f
            ]
            if values.any():
                yield cells[values != 0], free

    def size(self) -> int:
        """How many cells `support` would have to list."""
        return sum(len(cells) * math.prod(n for n, _ in free) for cells, free in self._spans())

    def support(self) -> IntArray:
        """In order, the cells that some entry gave a value other than 0."""
        parts: list[IntArray] = [np.zeros(0, np.int64)]
        for cells, free in self._spans():
            for count, stride in free:
                cells = (cells[:, None] + stride * np.arange(count)).ravel()
            parts.append(cells)
        ordered = np.sort(np.concatenate(parts))
        return ordered[np.diff(ordered, prepend=-1) > 0]

    def read(self, *where: IntArray) -> tuple[FloatArray, IntArray]:
        """The value of each of these cells, and the token of the entry that gave it, or 0."""
        count = len(where[0])
        value, rank = np.zeros(count), np.zeros(count)
        for fixed, cells, values, ranks in self._groups:
            wanted = np.zeros(count, np.int64)
            for axis in np.flatnonzero(fixed):
                wanted += where[axis].astype(np.int64) * self._strides[axis]
            i = np.searchsorted(cells, wanted).clip(max=len(cells) - 1)
            newer = (cells[i] == wanted) & (ranks[i] > rank)
            value[newer], rank[newer] = values[i[newer]], ranks[i[newer]]
        return value, rank.astype(np.int64) // 2
