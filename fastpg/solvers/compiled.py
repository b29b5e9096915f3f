"""All that the engine needs which does not depend on theta, found once."""

import math
from functools import cached_property

import numpy as np

from fastpg._kernels import tables
from fastpg.model.criteria import AverageReward, Criterion, gamma_of, horizon_of
from fastpg.model.graphs import distances
from fastpg.model.policies import PolicyTable
from fastpg.model.restricted import RestrictedMDP
from fastpg.model.sparse import Sparse
from fastpg.resources import require_memory

SMALL = 256  # up to this many states, dense elimination and its careful path are always cheap


class CompiledProblem:
    def __init__(
        self, model: RestrictedMDP, criterion: Criterion, table: PolicyTable, entropy: float
    ) -> None:
        self.model, self.table, self.entropy = model, table, entropy
        self.gamma, self.horizon = gamma_of(criterion), horizon_of(criterion)
        n, outcomes = model.n, model.outcomes
        self.dense = len(outcomes.value) > len(outcomes) * n / 4

        self.class_count, self.recurrent = 0, None
        if isinstance(criterion, AverageReward):
            self.class_count = int(model.classes.max()) + 1
            if model.classes.any():
                self.recurrent = model.classes >= 0
        self.tabular = model.mdp._sees_states and table.features is None  # logits for each state
        self.bare_table = self.tabular and not entropy and table.available is None
        self.careful_first = bool(self.horizon) or (n <= SMALL and self.recurrent is None)

        # Where no episode ends, a constant in the rewards changes no advantage, only digits.
        paid = model.reward[model.available]
        self.offset = 0.0 if model.ends else min(max(0.0, paid.min()), paid.max())
        self.offset_rewards = ((model.reward - self.offset) + model.reward_low) * model.available
        self.reward_size = np.abs(paid).max() + entropy
        self.offset_reward_size = np.abs(self.offset_rewards).max()
        self.even = self.dense
        if self.horizon and not self.dense:
            sizes = np.abs(self.offset_rewards).max(1)
            self.even = sizes.max() <= 300 * sizes.min()
        self.equivalent_action = tables.equivalent_actions(
            outcomes.start, outcomes.column, outcomes.value, model.reward, model.reward_low
        )

        # Multiply-adds, roughly, where a sparse one counts as four.
        self.flows = n * n if self.dense else 4 * min(len(outcomes.value), n * n)
        self.cost = table.cost + (len(outcomes) * n if self.dense else 8 * len(outcomes.value)) * 2
        self.cost += (
            self.horizon * (3 * self.flows + 40 * n) if self.horizon else min(n, 100) * n * n / 3
        )
        self.depth, self.breadth = (n, n) if n <= 64 or self.horizon else self._extent()
        if self.horizon:
            require_memory(
                8 * self.horizon * (n + 4),
                f"A horizon of {self.horizon:,} steps over {n:,} states",
                "Use a shorter horizon, Discounted or AverageReward.",
            )

    @property
    def pattern(self) -> Sparse:
        return self.model.successors[0]

    @property
    def slots(self) -> Sparse:
        return self.model.successors[1]

    @cached_property
    def neighbours(self) -> Sparse:
        """The symmetric pattern among the states."""
        links = self.pattern.csr[:, : self.model.n]
        links = links + links.T
        return Sparse(links.indptr, links.indices, links.data, self.model.n)

    def _extent(self) -> tuple[int, int]:
        """The number of levels in a breadth-first search, and the size of the widest."""
        model = self.model
        source = np.arange(model.n) == model.start.argmax()
        level = distances(model.outcomes, source, model.actions)
        if np.count_nonzero(level < 0) > model.n / 8:
            level = distances(self.neighbours, source)
        sizes = np.bincount(level + 1)
        if sizes[0] > model.n / 8:  # several parts, of which nothing is known
            return model.n, max(int(sizes[1:].max()), math.isqrt(model.n))
        return len(sizes), int(sizes[1:].max())
