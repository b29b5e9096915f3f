"""A model, a criterion and a policy together."""

from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import FloatArray, Immutable, as_instance, as_number
from fastpg.exact.engines import Methods
from fastpg.exact.evaluation import Evaluation
from fastpg.exact.layout import Layout
from fastpg.exact.refinement import Solution
from fastpg.exact.solver import STATUS, Field, Status, Wanted, answer_for, solve
from fastpg.model.chain import Chain, gradient_chain, reachable_chain, valued_chain
from fastpg.model.criteria import Criterion, as_criterion
from fastpg.model.mdp import MDP
from fastpg.model.policies import Policy, PolicyTable, TabularSoftmax, as_policy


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
    _reachable: Chain
    _methods: Methods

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
            _reachable=reachable_chain(mdp, criterion),
        )
        vars(self).update(_methods=self._methods_on(gradient_chain(self._reachable, criterion)))

    def _methods_on(self, chain: Chain) -> Methods:
        return Methods(Layout(chain, self.criterion, self._table, self.entropy))

    @cached_property
    def _everywhere(self) -> Methods:
        """Solvers for all the states that have a value, whether or not J depends on them."""
        chain = self._methods.layout.chain
        if (chain.mask(np.ones(chain.n, bool)) | self.mdp.terminal).all():
            return self._methods
        return self._methods_on(valued_chain(self.mdp, self.criterion))

    def _solve(self, theta: ArrayLike, wanted: Wanted) -> tuple[FloatArray, Solution]:
        theta = self._table.read(theta, batch=True)
        solution = solve(self._methods, theta.reshape(-1, self._table.size), wanted)
        status = solution.report[:, STATUS]
        if status.any():
            if wanted == Wanted.OBJECTIVE_ONLY:  # the gradient's digits are nobody's concern
                status[status < Status.NOT_FINITE] = 0
            answer_for(solution.report, theta, self._methods.layout)
        return theta, solution

    def _field(self, theta: FloatArray, solution: Solution, field: Field) -> Any:
        """One number of the report for each theta: a float, or an array for a batch."""
        batch = theta.shape[: -len(self.theta_shape)]
        column = solution.report[:, field]
        return column.reshape(batch).copy() if batch else float(column[0])

    def objective(self, theta: ArrayLike) -> Any:
        """J(theta)."""
        result = self._methods.current.engine.quickly(theta, False)
        if result is not None:
            return result[0]
        return self._field(*self._solve(theta, Wanted.OBJECTIVE_ONLY), Field.OBJECTIVE)

    def value_and_grad(self, theta: ArrayLike) -> tuple[Any, FloatArray]:
        """J(theta) and ∇J(theta), to ten digits or with an `AccuracyWarning`."""
        result = self._methods.current.engine.quickly(theta, True)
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
