"""The batches of one probe: all of them, with their probabilities, or a random sample."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray, IntArray
from fastpg.checks.audit.probes import Episodes
from fastpg.checks.audit.target import Target
from fastpg.sampling.trajectories import Batch

FEWEST_MEETINGS = 25  # with a kind of episode, for a sample to be sure to meet it


@dataclass(frozen=True)
class Shape:
    """A batch has `groups` groups of `size` episodes. A group's episodes share their start."""

    groups: int
    size: int

    @property
    def labels(self) -> IntArray:
        return np.repeat(np.arange(self.groups), self.size)


def take(episodes: Episodes, members: IntArray, shape: Shape) -> Batch:
    """The batch of these episodes, or a stack of batches. It shares no memory."""
    table: Any = episodes.table
    fields = {name: x[members] for name, x in vars(table).items() if name not in SHARED_FIELDS}
    return Batch(
        **fields,
        groups=shape.labels,
        critic=table.critic.copy(),
        ref_logits=table.ref_logits.copy(),
    )


SHARED_FIELDS = ("groups", "critic", "ref_logits")


def _by_start(episodes: Episodes) -> list[tuple[float, IntArray]]:
    kinds = [np.flatnonzero(episodes.starts == s) for s in np.unique(episodes.starts)]
    return [(episodes.chances[own].sum(), own) for own in kinds]


def count_batches(episodes: Episodes, shape: Shape, ordered: bool) -> int:
    def ways(kinds: int, count: int) -> int:
        return kinds**count if ordered else math.comb(kinds + count - 1, count)

    return ways(sum(ways(len(own), shape.size) for _, own in _by_start(episodes)), shape.groups)


def every_batch(episodes: Episodes, shape: Shape, ordered: bool) -> tuple[IntArray, FloatArray]:
    """Each batch's episodes and its probability. Unordered, each multiset of groups comes once."""
    groups, chances = [], []
    for share, own in _by_start(episodes):
        members, given_start = _draws(episodes.chances[own] / share, shape.size, ordered)
        groups.append(own[members])
        chances.append(share * given_start)
    members, chance = _draws(np.concatenate(chances), shape.groups, ordered)
    return np.concatenate(groups)[members].reshape(len(members), -1), chance


def _draws(chances: FloatArray, count: int, ordered: bool) -> tuple[IntArray, FloatArray]:
    kinds = range(len(chances))
    if ordered:
        members = np.array(list(product(kinds, repeat=count)))
        return members, chances[members].prod(1)
    members = np.array(list(combinations_with_replacement(kinds, count)))
    # In a sorted row, the k-th repeat of a kind divides the number of orders by k.
    repeats = np.ones(members.shape)
    for i in range(1, count):
        repeats[:, i] += repeats[:, i - 1] * (members[:, i] == members[:, i - 1])
    return members, np.prod(chances[members] * np.arange(1, count + 1) / repeats, 1)


def sample_batches(
    episodes: Episodes, shape: Shape, count: int, rng: np.random.Generator
) -> IntArray:
    by_start = _by_start(episodes)
    starts = rng.choice(len(by_start), count * shape.groups, p=[share for share, _ in by_start])
    members = np.empty((len(starts), shape.size), np.int64)
    for i, (share, own) in enumerate(by_start):
        size = np.count_nonzero(starts == i), shape.size
        members[starts == i] = rng.choice(own, size, p=episodes.chances[own] / share)
    return members.reshape(count, -1)


def shuffled(members: IntArray, shape: Shape, rng: np.random.Generator) -> IntArray:
    """One batch with its groups, and the episodes within each, in another order."""
    return rng.permutation(rng.permuted(members.reshape(shape.groups, -1), axis=1)).ravel()


def control_variates(
    episodes: Episodes, members: IntArray, shape: Shape, gamma: float
) -> FloatArray:
    """Columns whose mean is known to be 0, and which explain most of an estimator's noise.

    A sum over episodes is linear in how often each kind occurs, so those counts explain it all.
    The rest are the scores times the returns of the other episodes, as in a batch's baseline.
    """
    columns = [np.zeros((len(members), 0))]
    expected = episodes.chances * members.shape[1]
    if len(members) * expected.min() >= FEWEST_MEETINGS:
        columns.append((members[:, :, None] == np.arange(len(expected))).sum(1) - expected)
    batch, acting = take(episodes, members, shape), episodes.setup.probe.table
    for advantage in ("total", "to_go") if shape.size > 1 else ():
        alone = Target(gamma, advantage=advantage)
        baseline = alone(acting, batch) - replace(alone, normalise="leave_one_out")(acting, batch)
        columns.append(baseline[:, :, 1:].reshape(len(members), -1))
    return np.hstack(columns)
