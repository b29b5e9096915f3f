"""Searches in the graph of where each state can lead. Node n is the end of the episode."""

from typing import Any

import numpy as np

from fastpg._kernels import tables
from fastpg.arrays import BoolArray, IntArray
from fastpg.model.sparse import Sparse


def distances(graph: Sparse, sources: BoolArray, group: int = 1) -> IntArray:
    """Steps from the nearest source, or −1, where each node owns `group` rows of the graph."""
    start = np.ascontiguousarray(graph.start[::group])
    return tables.levels(start, graph.column, sources.view(np.uint8))


def steps_to(graph: Sparse, targets: BoolArray) -> IntArray:
    """Steps to the nearest target in a graph (n, n + 1), or −1. Node n is the end."""
    back = graph.csr.tocsc()
    return distances(Sparse(back.indptr, back.indices, back.data, 0), targets)


def recurrent_classes(graph: Sparse) -> IntArray:
    from scipy.sparse.csgraph import connected_components

    square: Any = Sparse(
        np.append(graph.start, graph.start[-1]), graph.column, graph.value, graph.width
    )
    links = square.csr.copy()
    links.sum_duplicates()
    count, component = connected_components(links, connection="strong")
    closed = np.ones(count, bool)
    closed[component[-1]] = False
    if count > 2 or (len(graph.column) and graph.column.max() == len(graph)):
        source = np.repeat(component[:-1], graph.lengths)
        closed[source[source != component[graph.column]]] = False
    return np.where(closed, np.cumsum(closed) - 1, -1)[component[:-1]]
