"""A model, a criterion and a policy together."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import as_instance, as_number
from fastpg.arrays import FloatArray, Immutable
from fastpg.exact.evaluation import Evaluation
from fastpg.model.criteria import Criterion, as_criterion
from fastpg.model.mdp import MDP
from fastpg.model.policies import Policy, PolicyTable, TabularSoftmax, as_policy
from fastpg.model.restricted import RestrictedMDP, part_that_counts, reachable_part, valued_part
from fastpg.solvers.choice import SolverChoice
from fastpg.solvers.compiled import CompiledProblem
from fastpg.solvers.ladder import STATUS, Field, Status, Wanted, raise_or_warn, solve
from fastpg.solvers.refinement import Solution


class Problem(Immutable):
    """The objective J(theta) of a softmax policy on an MDP.

    It is checked once, chooses its own storage and solver, can be pickled, and may be shared
    between threads. `entropy` τ adds −τ·log π(a|o) to each reward.

    Leading axes on theta are a batch, and come first in the results.
    """

    mdp: MDP
    criterion: Criterion
    policy: Policy
    entropy: float
    theta_shape: tuple[int, ...]

    _table: PolicyTable
    _reachable: RestrictedMDP
    _solvers: SolverChoice

    def __init__(
        self,
        mdp: MDP,
        criterion: Criterion,
        policy: Policy = TabularSoftmax(),  # noqa: B008 (it is immutable)
        *,
        entropy: float = 0.0,
    ) -> None:
        mdp = as_instance("mdp", mdp, MDP, "an MDP")
        table = PolicyTable(as_policy(policy), mdp._mask)
        vars(self).update(
            mdp=mdp,
            criterion=as_criterion(criterion),
            policy=policy,
            entropy=as_number("entropy", entropy, 0, 1e150),
            theta_shape=table.shape,
            _table=table,
            _reachable=reachable_part(mdp, criterion),
        )
        vars(self).update(_solvers=self._solvers_on(part_that_counts(self._reachable, criterion)))

    def _solvers_on(self, model: RestrictedMDP) -> SolverChoice:
        return SolverChoice(CompiledProblem(model, self.criterion, self._table, self.entropy))

    @cached_property
    def _everywhere(self) -> SolverChoice:
        """Solvers for all the states that have a value, whether or not J depends on them."""
        model = self._solvers.compiled.model
        if (model.mask(np.ones(model.n, bool)) | self.mdp.terminal).all():
            return self._solvers
        return self._solvers_on(valued_part(self.mdp, self.criterion))

    def _solve(self, theta: ArrayLike, wanted: Wanted) -> tuple[FloatArray, Solution]:
        theta = self._table.read(theta, batch=True)
        solution = solve(self._solvers, theta.reshape(-1, self._table.size), wanted)
        status = solution.report[:, STATUS]
        if status.any():
            if wanted == Wanted.OBJECTIVE_ONLY:  # the gradient's digits are nobody's concern
                status[status < Status.NOT_FINITE] = 0
            raise_or_warn(solution.report, theta, self._solvers.compiled)
        return theta, solution

    def _field(self, theta: FloatArray, solution: Solution, field: Field) -> Any:
        """One number of the report for each theta: a float, or an array for a batch."""
        batch = theta.shape[: -len(self.theta_shape)]
        column = solution.report[:, field]
        return column.reshape(batch).copy() if batch else float(column[0])

    def objective(self, theta: ArrayLike) -> Any:
        """J(theta)."""
        result = self._solvers.current.engine.evaluate_small(theta, False)
        if result is not None:
            return result[0]
        return self._field(*self._solve(theta, Wanted.OBJECTIVE_ONLY), Field.OBJECTIVE)

    def value_and_grad(self, theta: ArrayLike) -> tuple[Any, FloatArray]:
        """J(theta) and ∇J(theta), to ten digits or with an `AccuracyWarning`."""
        result = self._solvers.current.engine.evaluate_small(theta, True)
        if result is not None:
            return result
        theta, solution = self._solve(theta, Wanted.GRADIENT)
        return self._field(theta, solution, Field.OBJECTIVE), solution.gradient.reshape(theta.shape)

    def evaluate(self, theta: ArrayLike) -> Evaluation:
        """J and ∇J, with the occupancy, the values and the advantages that they are made of."""
        return Evaluation(self, *self._solve(theta, Wanted.DETAILS))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(Problem, entropy=self.entropy), (self.mdp, self.criterion, self.policy)

    def __repr__(self) -> str:
        entropy = f", entropy={self.entropy:g}" if self.entropy else ""
        return f"Problem({self.mdp}, {self.criterion}, {self.policy}{entropy})"


def as_problem(problem: object) -> Problem:
    return as_instance("problem", problem, Problem, "a Problem(mdp, criterion)")
