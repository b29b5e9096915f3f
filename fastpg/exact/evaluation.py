"""Everything that one exact evaluation knows."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from fastpg.arguments import as_instance
from fastpg.arrays import FloatArray
from fastpg.errors import ModelError, UnderflowError
from fastpg.model.policies import entropy_rewards
from fastpg.model.scores import centred
from fastpg.resources import require_memory
from fastpg.solvers import decimals
from fastpg.solvers.choice import TOLERANCE
from fastpg.solvers.compiled import CompiledProblem
from fastpg.solvers.core import core_of
from fastpg.solvers.ladder import PolicyLadder, Rounded, Status, joined, rounded
from fastpg.solvers.refinement import Solution
from fastpg.solvers.solution import STATUS, Field, Wanted, raise_or_warn, solve
from fastpg.solvers.system import EPS, PolicySystem
from fastpg.solvers.timeline import Timeline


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

    def __init__(self, problem: Any, theta: FloatArray, solution: Solution) -> None:
        self.problem, self.theta, self._solution = problem, theta.copy(), solution
        self._batch = theta.shape[: -len(problem.theta_shape)]
        self.objective: Any = report_field(solution, Field.OBJECTIVE, self._batch)
        self.gradient: FloatArray = solution.gradient.reshape(theta.shape)
        self.gradient_error: Any = report_field(solution, Field.GRADIENT_ERROR, self._batch)
        self.probabilities = self._shaped(solution.probabilities)

    def _shaped(self, rows: FloatArray) -> FloatArray:
        return rows.reshape(self._batch + rows.shape[1:])

    @property
    def _thetas(self) -> FloatArray:
        return self.theta.reshape(len(self._solution.report), core_of(self.problem).table.size)

    @cached_property
    def occupancy(self) -> FloatArray:
        core, d = core_of(self.problem), self._solution.occupancy
        for i in self._solution.report[:, Field.OCCUPANCY_NOISE].nonzero()[0]:
            ladder = PolicyLadder(core.solvers, self._thetas[i])
            d[i] = ladder.solved(lambda timeline: timeline.occupancy[0])
        return self._shaped(core.compiled.model.expand(d))

    @cached_property
    def state_distribution(self) -> FloatArray:
        total = self.occupancy.sum(-1, keepdims=True)
        return self.occupancy / np.where(total > 0, total, np.nan)

    @cached_property
    def v(self) -> FloatArray:
        solvers = core_of(self.problem).everywhere
        if solvers.compiled.horizon:
            return self._on_all_states(self._sweep(advantages=False), -1)
        v, _, noise = self._everywhere
        self._require_memory(v.size)
        for i in noise.nonzero()[0]:
            mend_small_values(PolicyLadder(solvers, self._thetas[i]), v[i], noise[i])
        return self._on_all_states(v, -1)

    @cached_property
    def advantage(self) -> FloatArray:
        compiled = core_of(self.problem).everywhere.compiled
        advantage = self._sweep(advantages=True) if compiled.horizon else self._everywhere[1]
        self._require_memory(advantage.size * (4 if compiled.entropy else 1))
        if compiled.entropy:
            bonus = entropy_advantage(compiled, self._thetas, self._solution.probabilities)
            advantage = advantage + (bonus[:, None] if compiled.horizon else bonus)
        return self._on_all_states(advantage, -2)

    @cached_property
    def q(self) -> FloatArray:
        mdp = self.problem.mdp
        v, advantage = self.v, self.advantage
        self._require_memory(advantage.size)
        q = v[..., None] + advantage
        q[..., ~mdp.available | mdp.terminal[:, None]] = 0
        return q

    def _require_memory(self, entries: int) -> None:
        share = self.problem.mdp.n_states / core_of(self.problem).everywhere.compiled.model.n
        require_memory(8 * entries * share, f"A table of {entries:,} values")

    @cached_property
    def _everywhere(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """v, the advantage and the noise in v for each theta, on every state that has them."""
        core, solution = core_of(self.problem), self._solution
        solvers, model = core.everywhere, core.compiled.model
        noise = solution.report[:, Field.VALUE_NOISE]
        if solvers.compiled.recurrent is not None:
            self._require_memory(2 * len(noise) * solvers.compiled.model.reward.size)
            v = np.empty((len(noise), solvers.compiled.model.n))
            advantage = np.empty((*v.shape, model.actions))
            for i, theta in enumerate(self._thetas):
                v[i], advantage[i] = _differential_values(PolicyLadder(solvers, theta))
            return v, advantage, 0 * noise
        if solvers is core.solvers:
            return solution.v, solution.advantage, noise
        whole = solve(solvers, self._thetas, Wanted.ADVANTAGE)
        lost = whole.report[:, STATUS] >= Status.NOT_FINITE
        raise_or_warn(whole.report[~lost], Wanted.ADVANTAGE)
        whole.v[lost], whole.advantage[lost] = np.nan, np.nan
        if model.start.any():  # the first solve gave these states all the care that J needs
            places = np.searchsorted(solvers.compiled.model.states, model.states)
            whole.v[:, places], whole.advantage[:, places] = solution.v, solution.advantage
        return (
            whole.v,
            whole.advantage,
            np.maximum(noise, whole.report[:, Field.VALUE_NOISE]) * ~lost,
        )

    def _sweep(self, advantages: bool) -> FloatArray:
        solver = core_of(self.problem).everywhere.first
        horizon, model = solver.compiled.horizon, solver.compiled.model
        shape = (horizon, model.n, model.actions) if advantages else (horizon, model.n)
        size = 24 * len(self._thetas) * math.prod(shape) / model.n * model.mdp.n_states
        require_memory(size, f"The values at each of {horizon:,} steps")
        tables = np.empty((len(self._thetas), *shape))
        for table, theta in zip(tables, self._thetas, strict=True):
            PolicySystem(solver, theta).workspace.sweep(table)
        if advantages:
            tables *= model.available
        return tables

    def _on_all_states(self, table: FloatArray, axis: int) -> FloatArray:
        model = core_of(self.problem).everywhere.compiled.model
        return self._shaped(model.expand_values(table, axis))

    def __repr__(self) -> str:
        if self._batch:
            return (
                f"Evaluation(batch of shape {self._batch}, gradient of shape {self.gradient.shape})"
            )
        return (
            f"Evaluation(objective={self.objective:.10g}, "
            f"max|gradient|={np.abs(self.gradient).max():.4g} ± {self.gradient_error:.0e})"
        )


def report_field(solution: Solution, field: Field, batch: tuple[int, ...]) -> Any:
    """One number of the report for each theta: a float, or an array for a batch."""
    column = solution.report[:, field]
    return column.reshape(batch).copy() if batch else float(column[0])


def solution_of(evaluation: Evaluation) -> Solution:
    return evaluation._solution


def as_evaluation(evaluation: object) -> Evaluation:
    evaluation = as_instance("evaluation", evaluation, Evaluation, "a result of problem.evaluate")
    if evaluation.theta.shape != evaluation.problem.theta_shape:
        raise ModelError("evaluation is of a batch, and this call takes that of one theta.")
    return evaluation


def entropy_advantage(compiled: CompiledProblem, thetas: FloatArray, pi: FloatArray) -> FloatArray:
    """E[−τ·log π(a|o) | s, a] less its mean, as (runs, n, A): what a `Solution` leaves out."""
    model, matrix = compiled.model, compiled.model.observation_matrix
    bonus = entropy_rewards(compiled.table, thetas, compiled.entropy).reshape(pi.shape)
    bonus, chance = bonus[:, matrix.column], pi[:, matrix.column]
    if model.noisy:  # weigh the observations by their posterior, given the action
        share, first = matrix.value[:, None], matrix.start[:-1]
        weight = np.maximum(chance, 1e-300) * share
        bonus = np.add.reduceat(weight * bonus, first, 1) / np.add.reduceat(weight, first, 1)
        chance = np.add.reduceat(chance * share, first, 1)
    return (bonus - np.sum(chance * bonus, -1, keepdims=True)) * model.available


def mend_small_values(ladder: PolicyLadder, v: FloatArray, noise: float) -> None:
    """Solve again for the values that lie under a noise which all of them share."""
    compiled = ladder.compiled
    drowned = noise > TOLERANCE * (np.abs(v) + np.abs(compiled.model.reward).min(1))

    def plain_values(timeline: Timeline) -> tuple[FloatArray, FloatArray]:
        rewards = compiled.model.reward[timeline.state] + timeline.system.bonus[timeline.seen]
        plain, size = (timeline.values(timeline.mean(x)[None])[0] for x in (rewards, abs(rewards)))
        return plain, timeline.system.solver.rounding * EPS * size

    if drowned.any() and not compiled.class_count:  # differential values have no small ones
        plain, error = ladder.solved(plain_values)
        np.copyto(v, plain, where=drowned & (error < noise))


def _differential_values(ladder: PolicyLadder) -> tuple[Any, ...]:
    """v and the advantage under average reward, with transient states or several classes."""
    compiled = ladder.compiled

    def in_floats(timeline: Timeline) -> Rounded:
        v, q = timeline.own_values_and_q
        advantage = centred(timeline.system.action_probabilities, q[0]) * compiled.model.available
        scale = compiled.reward_size + np.abs(v).max()
        return joined(rounded(v[0], scale), rounded(advantage, scale, compiled.entropy))

    def in_decimals(system: decimals.DecimalSystem, _logits: Any) -> tuple[Any, ...]:
        solution = system.solution()
        return solution.v[0], solution.advantage[0]

    try:
        return ladder.guarded("A value or an advantage", in_floats, ladder.in_decimals(in_decimals))
    except UnderflowError:
        return np.nan, np.nan
