"""What a `Problem` is made of, for the calls that take one."""

from functools import cached_property
from typing import Any

import numpy as np

from fastpg.model.criteria import Criterion
from fastpg.model.mdp import MDP, data_of
from fastpg.model.policies import Policy, PolicyTable
from fastpg.model.restricted import part_that_counts, reachable_part, valued_part
from fastpg.solvers.choice import SolverChoice
from fastpg.solvers.compiled import CompiledProblem


class ProblemCore:
    """The policy's `table`, the `reachable` states, and `solvers` for those that J depends on."""

    def __init__(self, mdp: MDP, criterion: Criterion, policy: Policy, entropy: float) -> None:
        self.table = PolicyTable(policy, data_of(mdp).policy_mask)
        self.reachable = reachable_part(mdp, criterion)
        model = part_that_counts(self.reachable, criterion)
        self.compiled = CompiledProblem(model, criterion, self.table, entropy)
        self.solvers = SolverChoice(self.compiled)
        self.evaluate_small = self.solvers.first.engine.evaluate_small

    @cached_property
    def everywhere(self) -> SolverChoice:
        """Solvers for all the states that have a value, whether or not J depends on them."""
        compiled, mdp = self.compiled, self.compiled.model.mdp
        if (compiled.model.mask(np.ones(compiled.model.n, bool)) | mdp.terminal).all():
            return self.solvers
        model = valued_part(mdp, compiled.criterion)
        return SolverChoice(
            CompiledProblem(model, compiled.criterion, self.table, compiled.entropy)
        )


def core_of(problem: Any) -> ProblemCore:
    return problem._core
