"""Tiny MDPs whose every batch of episodes can be listed, with its probability."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray, IntArray, sums_by
from fastpg.exact.problem import Problem
from fastpg.model.criteria import FiniteHorizon
from fastpg.model.mdp import MDP
from fastpg.model.scores import weighted_scores
from fastpg.sampling.trajectories import Batch, Trajectories


@dataclass(frozen=True)
class Probe:
    """Rows are (state, action, probability, next state, reward). The last state is terminal."""

    name: str
    rows: list[tuple[int, int, float, int, float]]
    logits: list[list[float]]
    start: dict[int, float]
    horizon: int
    seen: int  # the steps before an episode is cut short


FORK = Probe(
    "an early exit",
    [(0, 0, 1, 2, 1.5), (0, 1, 1, 1, -0.5), (1, 0, 1, 2, 1), (1, 1, 1, 2, 4)],
    [[-0.25, 0.5], [0.75, 0], [0, 0]], {0: 1}, 2, 2,
)  # fmt: skip
CHAIN = Probe(
    "two steps in a row",
    [(0, 0, 1, 1, 0), (0, 1, 1, 1, 1), (1, 0, 1, 2, 0), (1, 1, 1, 2, 1)],
    [[0, 0], [0, 0], [0, 0]], {0: 1}, 2, 2,
)  # fmt: skip
THREE_ACTIONS = Probe(
    "three actions and a random start",
    [(0, 0, 1, 1, 1), (0, 1, 1, 3, -2), (0, 2, 1, 3, 0.5), (1, 0, 1, 3, 2), (1, 1, 1, 3, 0),
     (1, 2, 1, 2, -1), (2, 0, 1, 3, 3), (2, 1, 1, 3, -1), (2, 2, 1, 3, 0.25)],
    [[0.5, 0, -0.5], [0, 0.25, 1], [-1, 0, 0.5], [0, 0, 0]], {0: 0.75, 2: 0.25}, 3, 3,
)  # fmt: skip
_LOOP: list[tuple[int, int, float, int, float]] = [
    (0, 0, 0.5, 0, 1), (0, 0, 0.5, 1, 2), (0, 1, 0.75, 1, -1), (0, 1, 0.25, 2, 3),
    (1, 0, 1, 0, 0.5), (1, 1, 0.5, 1, 2.5), (1, 1, 0.5, 2, -2),
]  # fmt: skip
LOOP = Probe("a loop with random rewards", _LOOP, [[0.5, -0.25], [0, 0.75], [0, 0]], {0: 1}, 3, 3)
CUT = Probe("episodes cut short", _LOOP, LOOP.logits, {0: 1}, 4, 2)
CUT_AT_ONCE = Probe("episodes cut after one step", FORK.rows, FORK.logits, {0: 1}, 2, 1)


class Enumeration:
    """Every episode of a probe, as one padded table, and the gradient that they should give."""

    def __init__(self, probe: Probe, gamma: float, width: int) -> None:
        self.probe, self.logits = probe, np.array(probe.logits, np.float64)
        end = len(probe.logits) - 1
        columns: Any = zip(*probe.rows, strict=True)
        mdp = MDP.from_outcomes(*columns, start=probe.start, terminal=[end])
        exact = Problem(mdp, FiniteHorizon(probe.horizon, gamma)).evaluate(self.logits)
        self.pi = exact.probabilities
        paths = [path for s, p in probe.start.items() for path in self._paths(p, [s], [], [])]
        chances, states, actions, rewards = zip(*paths, strict=True)
        self.chances = np.array(chances)
        cut = [s[-1] != end and probe.seen < probe.horizon for s in states]
        table = Trajectories.from_episodes(states, actions, rewards, truncated=cut).padded()
        fields = {
            name: np.pad(x, ((0, 0), (0, width - x.shape[1])))
            for name, x in vars(table).items()
            if x is not None
        }
        t, mask = np.arange(width), fields["mask"]
        v = np.pad(exact.v, ((0, width + 1), (0, 0)))
        self.episodes = Batch(
            **fields,
            values=v[t, fields["observations"]] * mask,
            next_values=v[t + 1, fields["next_observations"]] * mask,
        )
        self.is_cut = any(cut)
        # The theorem's terms for the steps that are seen: the whole gradient, unless cut short.
        advantage = np.pad(exact.advantage, ((0, width), (0, 0), (0, 0)))
        weights = gamma**t * advantage[t, fields["observations"], fields["actions"]]
        self.target = (
            self.gradient(self.episodes, weights * self.chances[:, None])
            if self.is_cut
            else exact.gradient
        )

    def _paths(
        self, chance: float, states: list[int], actions: list[int], rewards: list[float]
    ) -> Iterator[Any]:
        rows = [row for row in self.probe.rows if row[0] == states[-1]]
        if not rows or len(actions) == self.probe.seen:
            yield chance, states, actions, rewards
            return
        for s, a, p, following, reward in rows:
            yield from self._paths(
                chance * self.pi[s, a] * p, [*states, following], [*actions, a], [*rewards, reward]
            )

    def batches(self, size: int, ordered: bool) -> tuple[IntArray, FloatArray]:
        """The episodes of every batch, and its probability. Unordered, each set comes once."""
        count = len(self.chances)
        if ordered:
            members = np.indices([count] * size).reshape(size, -1).T
            return members, self.chances[members].prod(1)
        members = np.array(list(combinations_with_replacement(range(count), size)))
        orders = [
            math.factorial(size) // math.prod(math.factorial(k) for k in np.bincount(row).tolist())
            for row in members
        ]
        return members, self.chances[members].prod(1) * np.array(orders, np.float64)

    def count(self, size: int, ordered: bool) -> int:
        return (
            len(self.chances) ** size if ordered else math.comb(len(self.chances) + size - 1, size)
        )

    def take(self, members: IntArray) -> Batch:
        return Batch(**{name: x[members] for name, x in vars(self.episodes).items()})

    def gradient(self, batch: Batch, weights: FloatArray) -> FloatArray:
        """Σ weights·ψ over every step."""
        cells = batch.observations * self.pi.shape[1] + batch.actions
        sums = sums_by(cells.ravel(), (weights * batch.mask).ravel(), self.pi.size).reshape(
            self.pi.shape
        )
        return weighted_scores(self.pi, sums)
