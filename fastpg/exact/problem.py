"""A model, a criterion and a policy together."""

from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from fastpg.arguments import as_instance, as_number
from fastpg.arrays import FloatArray, Immutable
from fastpg.exact.evaluation import Evaluation, report_field
from fastpg.model.criteria import Criterion, as_criterion
from fastpg.model.mdp import MDP
from fastpg.model.policies import Policy, TabularSoftmax, as_policy
from fastpg.solvers.core import ProblemCore
from fastpg.solvers.refinement import Solution
from fastpg.solvers.solution import Field, Wanted, solve_or_raise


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

    _core: ProblemCore

    def __init__(
        self,
        mdp: MDP,
        criterion: Criterion,
        policy: Policy = TabularSoftmax(),  # noqa: B008 (it is immutable)
        *,
        entropy: float = 0.0,
    ) -> None:
        mdp, criterion = as_instance("mdp", mdp, MDP, "an MDP"), as_criterion(criterion)
        policy, entropy = as_policy(policy), as_number("entropy", entropy, 0, 1e150)
        core = ProblemCore(mdp, criterion, policy, entropy)
        vars(self).update(
            mdp=mdp,
            criterion=criterion,
            policy=policy,
            entropy=entropy,
            theta_shape=core.table.shape,
            _core=core,
        )

    def _solve(self, theta: ArrayLike, wanted: Wanted) -> tuple[FloatArray, Solution]:
        return solve_or_raise(self._core.solvers, self._core.table.read(theta, batch=True), wanted)

    def objective(self, theta: ArrayLike) -> Any:
        """J(theta), to ten digits or with an `AccuracyWarning`."""
        result = self._core.evaluate_small(theta, False)
        if result is not None:
            return result[0]
        theta, solution = self._solve(theta, Wanted.OBJECTIVE_ONLY)
        return report_field(solution, Field.OBJECTIVE, theta.shape[: -len(self.theta_shape)])

    def value_and_grad(self, theta: ArrayLike) -> tuple[Any, FloatArray]:
        """J(theta) and ∇J(theta), to ten digits or with an `AccuracyWarning`."""
        result = self._core.evaluate_small(theta, True)
        if result is not None:
            return result
        theta, solution = self._solve(theta, Wanted.GRADIENT)
        objective = report_field(solution, Field.OBJECTIVE, theta.shape[: -len(self.theta_shape)])
        return objective, solution.gradient.reshape(theta.shape)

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
