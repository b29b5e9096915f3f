"""Everything that one exact evaluation knows."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.errors import UnderflowError
from fastpg.model.policies import entropy_rewards
from fastpg.resources import require_memory
from fastpg.solvers.ladder import STATUS, Field, Status, Wanted, solve
from fastpg.solvers.refinement import Refinement, Solution
from fastpg.solvers.system import PolicySystem

if TYPE_CHECKING:
    from fastpg.exact.problem import Problem


class Evaluation:
    """The result of `Problem.evaluate`. A batch's axes come first in every field.

    objective, gradient: J and ∇J.
    gradient_error: an estimated bound on the absolute error of every entry of the gradient.
    probabilities: π(a|o), as (O, A).
    occupancy: d(s) = Σ_t γ^t Pr(s_t = s), or the long-run share of time; 0 on terminal states.
    state_distribution: the occupancy, scaled to sum to 1.
    v, q, advantage: (S,), (S, A) and (S, A), after a time axis if there is a horizon. They are
        differential under average reward, 0 on terminal states and unavailable actions, and nan
        where no value exists.
    """

    def __init__(self, problem: "Problem", theta: FloatArray, solution: Solution) -> None:
        self.problem, self.theta, self._solution = problem, theta.copy(), solution
        self._batch = theta.shape[: -len(problem.theta_shape)]
        self.objective: Any = problem._field(theta, solution, Field.OBJECTIVE)
        self.gradient: FloatArray = solution.gradient.reshape(theta.shape)
        self.gradient_error: Any = problem._field(theta, solution, Field.GRADIENT_ERROR)
        self.probabilities = self._shaped(solution.probabilities)
        self.occupancy = self._shaped(problem._solvers.compiled.model.expand(solution.occupancy))

    def _shaped(self, rows: FloatArray) -> FloatArray:
        return rows.reshape(self._batch + rows.shape[1:])

    @property
    def _thetas(self) -> FloatArray:
        return self.theta.reshape(-1, self.problem._table.size)

    @cached_property
    def state_distribution(self) -> FloatArray:
        total = self.occupancy.sum(-1, keepdims=True)
        return self.occupancy / np.where(total > 0, total, np.nan)

    @cached_property
    def v(self) -> FloatArray:
        horizon = self.problem._solvers.compiled.horizon
        return self._on_all_states(self._sweep(False) if horizon else self._values[0], -1)

    @cached_property
    def advantage(self) -> FloatArray:
        compiled = self.problem._everywhere.compiled
        model = compiled.model
        advantage = self._sweep(True) if compiled.horizon else self._values[1]
        if compiled.entropy:
            advantage = advantage.copy()
            for row, theta in zip(advantage, self._thetas, strict=True):
                row += self._entropy_advantage(theta)
        return self._on_all_states(advantage * model.available, -2)

    @cached_property
    def q(self) -> FloatArray:
        mdp = self.problem.mdp
        return np.where(
            mdp.available & ~mdp.terminal[:, None], self.v[..., None] + self.advantage, 0
        )

    def _entropy_advantage(self, theta: FloatArray) -> FloatArray:
        """What the engine's advantage lacks of E[−τ·log π(a|o) | s, a], less its mean."""
        solvers = self.problem._everywhere
        compiled, system = solvers.compiled, PolicySystem(solvers, theta)
        observation_matrix, pi = compiled.model.observation_matrix.csr, system.pi
        bonus = entropy_rewards(compiled.table, theta, compiled.entropy)
        given_action = np.divide(
            observation_matrix @ (pi * bonus),
            system.action_probabilities,
            out=observation_matrix @ bonus,
            where=system.action_probabilities > 0,
        )
        if compiled.horizon:
            return given_action - (observation_matrix @ np.sum(pi * bonus, 1))[:, None]
        counted = 1 if compiled.recurrent is None else compiled.recurrent[:, None]
        centre = (observation_matrix @ np.sum(pi * bonus, 1))[:, None]
        return given_action - centre - counted * (observation_matrix @ bonus - centre)

    @cached_property
    def _values(self) -> tuple[FloatArray, FloatArray]:
        """v and the advantage of each theta, on every state that has them."""
        own, solvers = self.problem._solvers, self.problem._everywhere
        if solvers.compiled.recurrent is None:
            solution = self._solution
            if solvers is not own:
                solution = solve(solvers, self._thetas, Wanted.ADVANTAGE)
                solution.v[solution.report[:, STATUS] >= Status.NOT_FINITE] = np.nan
                solution.advantage[np.isnan(solution.v)] = np.nan
            v, advantage = solution.v, solution.advantage
        else:
            model = solvers.compiled.model
            v = np.full((len(self._thetas), model.n), np.nan)
            advantage = np.full((*v.shape, model.actions), np.nan)
            for i, theta in enumerate(self._thetas):
                try:
                    with np.errstate(all="ignore"):
                        refined = Refinement(
                            PolicySystem(solvers, theta), Wanted.DETAILS
                        ).solution()
                except UnderflowError:
                    continue
                v[i], advantage[i] = refined.v, refined.advantage
        # Where J depends on a state, the first solve gave its advantage all the care it needs.
        model, recurrent = own.compiled.model, own.compiled.recurrent
        if (solvers is not own or recurrent is not None) and model.start.any():
            among = slice(None) if recurrent is None else recurrent
            places = np.searchsorted(solvers.compiled.model.states, model.states[among])
            advantage[:, places] = self._solution.advantage[:, among]
            if recurrent is None:
                v[:, places] = self._solution.v
        return v, advantage

    def _sweep(self, advantages: bool) -> FloatArray:
        solvers = self.problem._everywhere
        horizon, mdp = solvers.compiled.horizon, self.problem.mdp
        size = len(self._thetas) * horizon * mdp.n_states * (mdp.n_actions if advantages else 1)
        require_memory(24 * size, f"The values at each of {horizon:,} steps")
        shape = (horizon, solvers.compiled.model.n, mdp.n_actions)[: 2 + advantages]
        tables = np.empty((len(self._thetas), *shape))
        for table, theta in zip(tables, self._thetas, strict=True):
            system = PolicySystem(solvers, theta)
            system.space().sweep(table)
        return tables

    def _on_all_states(self, table: FloatArray, axis: int) -> FloatArray:
        return self._shaped(self.problem._everywhere.compiled.model.expand_values(table, axis))

    @cached_property
    def _system(self) -> PolicySystem:
        """The policy's linear algebra, with this evaluation's factors if they are still held."""
        return PolicySystem(self.problem._solvers, self.theta)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_dynamics"}

    def __repr__(self) -> str:
        if self._batch:
            return (
                f"Evaluation(batch of shape {self._batch}, gradient of shape {self.gradient.shape})"
            )
        return (
            f"Evaluation(objective={self.objective:.10g}, "
            f"max|gradient|={np.abs(self.gradient).max():.4g} ± {self.gradient_error:.0e})"
        )
