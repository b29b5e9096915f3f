"""The plan of a sparse elimination, from the pattern alone (the elimination tree of Liu, 1990).

Nodes are numbered in their order of elimination, and `start` and `column` hold the symmetric
pattern.
"""

from libc.stdint cimport int32_t, int64_t

from fastpg._kernels.common.simd cimport index, padded

import numpy as np


cdef inline double front_cost(index pivots, index border) noexcept nogil:
    """Roughly the cycles that one front takes, to factor and to solve with."""
    cdef double p = padded(pivots), b = padded(border)
    return (p * p * p / 3 + p * b * (p + b)) / 5 + 1.5 * p * (p + 2 * b) + 3 * b * b + 60 * p + 400


def group_into_fronts(
    const int64_t[::1] start not None, const int32_t[::1] column not None, double most_fill
):
    """Build the elimination tree, and merge nodes into fronts wherever that is cheaper.

    Returns each node's front (named by its last node), its parent in the tree and its border's
    size; or None once the factors would pass `most_fill` entries.
    """
    cdef index n = len(start) - 1, i, j, k, child
    cdef int32_t[::1] parent = np.full(n, -1, np.int32), seen = np.full(n, -1, np.int32)
    cdef int32_t[::1] border = np.zeros(n, np.int32), pivots = np.ones(n, np.int32)
    cdef int32_t[::1] front = np.arange(n, dtype=np.int32)
    cdef double fill = 0
    with nogil:
        # Row i of the factor is the union of the tree's paths from its neighbours up to i.
        for i in range(n):
            seen[i] = i
            for k in range(start[i], start[i + 1]):
                j = column[k]
                while j < i and seen[j] != i:
                    seen[j] = i
                    border[j] += 1
                    fill += 2
                    if parent[j] < 0:
                        parent[j] = i
                    j = parent[j]
            if fill > most_fill:
                with gil:
                    return None
        for child in range(n):
            j = parent[child]
            if j >= 0 and front_cost(pivots[j] + pivots[child], border[j]) <= (
                front_cost(pivots[j], border[j]) + front_cost(pivots[child], border[child])
            ):
                front[child] = j
                pivots[j] += pivots[child]
        for i in range(n - 1, -1, -1):
            front[i] = front[front[i]]
    return np.asarray(front), np.asarray(parent), np.asarray(border)


def postorder(const int32_t[::1] parent not None):
    """Number a forest whose parents follow their children, so that each subtree is contiguous."""
    cdef index i, n = len(parent), roots = 0
    cdef int32_t[::1] size = np.ones(n, np.int32), offset = np.zeros(n, np.int32)
    for i in range(n):
        if parent[i] >= 0:
            offset[i] = size[parent[i]] - 1
            size[parent[i]] += size[i]
    for i in range(n - 1, -1, -1):
        if parent[i] >= 0:
            offset[i] += offset[parent[i]]
        else:
            offset[i], roots = roots, roots + size[i]
    return np.asarray(offset) + np.asarray(size) - 1


def fill_fronts(
    const int64_t[::1] start not None,
    const int32_t[::1] column not None,
    const int32_t[::1] front_of not None,
    const int64_t[::1] pivots not None,
    const int64_t[::1] children not None,
    const int64_t[::1] node_start not None,
    int32_t[::1] node not None,
    const int64_t[::1] entry_start not None,
    int32_t[::1] entry_row not None,
    int32_t[::1] entry_column not None,
):
    """List each front's border in `node`, which holds the pivots and otherwise n.

    Turns the entries' states into places in their front, where the exit is the leak's column.
    Returns each border state's place in the parent front, and the doubles that the stack needs.
    """
    cdef index n = len(front_of), f, i, j, k, c, first, count, child, depth = 0, stack = 0, most = 0
    cdef int32_t[::1] in_parent = np.zeros(len(node), np.int32), place = np.zeros(n + 1, np.int32)
    cdef int32_t[::1] seen = np.full(n, -1, np.int32), waiting = np.zeros(len(pivots), np.int32)
    with nogil:
        for f in range(pivots.shape[0]):
            first, count = node_start[f], pivots[f]
            for i in range(pivots[f]):
                if node[first + i] < n:
                    seen[node[first + i]], place[node[first + i]] = f, i
            for i in range(pivots[f]):
                if node[first + i] < n:
                    for k in range(start[node[first + i]], start[node[first + i] + 1]):
                        j = column[k]
                        if front_of[j] > f and seen[j] != f:
                            seen[j], place[j], node[first + count] = f, count, j
                            count += 1
            for c in range(children[f]):
                child = waiting[depth - 1 - c]
                for k in range(node_start[child] + pivots[child], node_start[child + 1]):
                    j = node[k]
                    if j < n:
                        if seen[j] != f:
                            seen[j], place[j], node[first + count] = f, count, j
                            count += 1
                        in_parent[k] = place[j]
                i = node_start[child + 1] - node_start[child] - pivots[child]
                stack -= i * (i + 1)
            depth -= children[f]
            place[n] = node_start[f + 1] - first
            for k in range(entry_start[f], entry_start[f + 1]):
                entry_row[k], entry_column[k] = place[entry_row[k]], place[entry_column[k]]
            i = place[n] - pivots[f]
            if i:
                waiting[depth], stack = f, stack + i * (i + 1)
                depth, most = depth + 1, max(most, stack)
    return np.asarray(in_parent), most
