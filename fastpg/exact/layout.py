"""All that the engine needs which does not depend on theta, found once."""

import math
from functools import cached_property

import numpy as np

from fastpg._kernels import tables
from fastpg.arguments import require_memory
from fastpg.model.chain import Chain, distances
from fastpg.model.criteria import AverageReward, Criterion, gamma_of, horizon_of
from fastpg.model.policies import PolicyTable
from fastpg.model.sparse import Sparse

SMALL = 256  # up to this many states, dense elimination and its careful path are always cheap


class Layout:
    def __init__(
        self, chain: Chain, criterion: Criterion, table: PolicyTable, entropy: float
    ) -> None:
        self.chain, self.table, self.entropy = chain, table, entropy
        self.gamma, self.horizon = gamma_of(criterion), horizon_of(criterion)
        n, outcomes = chain.n, chain.outcomes
        self.dense = len(outcomes.value) > len(outcomes) * n / 4

        self.classes, self.recurrent = 0, None
        if isinstance(criterion, AverageReward):
            self.classes = int(chain.classes.max()) + 1
            if chain.classes.any():
                self.recurrent = chain.classes >= 0
        self.tabular = chain.mdp._sees_states and table.features is None  # logits for each state
        self.plain = self.tabular and not entropy and table.available is None
        self.careful_first = bool(self.horizon) or (n <= SMALL and self.recurrent is None)

        # Where no episode ends, a constant in the rewards changes no advantage, only digits.
        paid = chain.reward[chain.available]
        self.offset = 0.0 if chain.ends else min(max(0.0, paid.min()), paid.max())
        self.centred = ((chain.reward - self.offset) + chain.reward_low) * chain.available
        self.reward_size = np.abs(paid).max() + entropy
        self.centred_size = np.abs(self.centred).max()
        self.even = self.dense
        if self.horizon and not self.dense:
            sizes = np.abs(self.centred).max(1)
            self.even = sizes.max() <= 300 * sizes.min()
        self.twin = tables.twins(
            outcomes.start, outcomes.column, outcomes.value, chain.reward, chain.reward_low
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
        return self.chain.successors[0]

    @property
    def slots(self) -> Sparse:
        return self.chain.successors[1]

    @cached_property
    def neighbours(self) -> Sparse:
        """The symmetric pattern among the states."""
        links = self.pattern.csr[:, : self.chain.n]
        links = links + links.T
        return Sparse(links.indptr, links.indices, links.data, self.chain.n)

    def _extent(self) -> tuple[int, int]:
        """The number of levels in a breadth-first search, and the size of the widest."""
        chain = self.chain
        source = np.arange(chain.n) == chain.start.argmax()
        level = distances(chain.outcomes, source, chain.actions)
        if np.count_nonzero(level < 0) > chain.n / 8:
            level = distances(self.neighbours, source)
        sizes = np.bincount(level + 1)
        if sizes[0] > chain.n / 8:  # several parts, of which nothing is known
            return chain.n, max(int(sizes[1:].max()), math.isqrt(chain.n))
        return len(sizes), int(sizes[1:].max())
