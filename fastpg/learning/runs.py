"""Independent runs of one method, advanced a stretch of steps at a time."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np

from fastpg._kernels import sampling
from fastpg.arrays import FloatArray, IntArray
from fastpg.errors import ModelError, UnderflowError
from fastpg.exact.curvature import natural_gradient
from fastpg.exact.evaluation import Evaluation
from fastpg.exact.problem import Problem
from fastpg.learning.methods import (
    GradientAscent,
    Method,
    NaturalAscent,
    OnlineActorCritic,
    Reinforce,
    step_sizes,
)
from fastpg.model.sparse import Sparse, is_sparse
from fastpg.moments.rule import Rule
from fastpg.moments.setting import OnModel
from fastpg.resources import require_memory
from fastpg.sampling.estimators import ActionValue
from fastpg.sampling.monte_carlo import estimate
from fastpg.sampling.plan import NO_LIMIT, plan_episodes
from fastpg.solvers.ladder import STATUS, Field, Status, Wanted, raise_or_warn

GROUP = 4  # runs that share lanes or a seed, and so are never parted
LONGEST_UPDATE = 2**25


class Runs(ABC):
    """`thetas` is (runs, size). A run that has met the tolerance has `stopped_at` ≥ 0."""

    step_cost: float  # multiply-adds, roughly, for one step of one run
    records_freely = False

    def __init__(
        self, problem: Problem, method: Any, thetas: FloatArray, seeds: Any, tolerance: float
    ) -> None:
        self.problem, self.method, self.tolerance = problem, method, tolerance
        self.thetas, self.seeds = thetas.copy(), seeds.copy()
        self.stopped_at = np.full(len(thetas), -1)
        self.prepare()

    @abstractmethod
    def prepare(self) -> None: ...

    @abstractmethod
    def advance(self, first: int, last: int, record_at: IntArray, threads: int) -> FloatArray:
        """Take these steps, and return J before each of `record_at`, as (runs, records)."""

    def sizes(self, first: int, last: int) -> FloatArray:
        return step_sizes("step_size", self.method.step_size, first, last)

    def shaped(self, thetas: FloatArray) -> FloatArray:
        return thetas.reshape(*thetas.shape[:-1], *self.problem.theta_shape)


def diverged(step: int, why: str = "theta is no longer finite") -> ModelError:
    return ModelError(f"The run diverged by step {step:,}: {why}. Use a smaller step_size.")


def check_finite(runs: Runs, thetas: FloatArray, step: int) -> None:
    if not np.abs(thetas).max() < 1e290 / max(runs.problem._table.row_norm, 1):
        raise diverged(step)


SATURATED = "the policy became so saturated that the way out of some states underflows"


class ExactRuns(Runs):
    """The whole loop is in the engine."""

    records_freely = True

    def prepare(self) -> None:
        self.solver = self.problem._solvers.current
        self.step_cost, self.worst = self.solver.cost, np.zeros((1, Field.FIELDS))

    def advance(self, first: int, last: int, record_at: IntArray, threads: int) -> FloatArray:
        going = np.flatnonzero(self.stopped_at < 0)
        thetas, in_lanes = self.thetas[going], self.solver.spread(len(self.thetas))[0]
        objectives = np.full((len(self.thetas), len(record_at)), np.nan)
        objectives[going], taken, reports = self.solver.engine.ascend(
            thetas, self.sizes(first, last), record_at - first, self.tolerance,
            isinstance(self.method, NaturalAscent), in_lanes, threads,
        )  # fmt: skip
        run = reports[:, STATUS].argmax()
        if reports[run, STATUS] == Status.BAD_THETA:
            raise diverged(first + taken[run])
        if reports[run, STATUS] == Status.NOT_FINITE:
            raise diverged(first + taken[run], SATURATED)
        if reports[run, STATUS] > self.worst[0, STATUS]:  # warn once
            self.worst = reports[run, None]
            raise_or_warn(self.worst, thetas, self.problem._solvers.compiled)
        self.thetas[going] = thetas
        self.stopped_at[going] = np.where(taken < last - first, first + taken, -1)
        return objectives


class SteppedRuns(Runs):
    """A loop in Python, for steps that each need solves which the engine does not chain."""

    def prepare(self) -> None:
        self.step_cost = self.problem._solvers.current.cost + 1e6
        self.records_freely = not isinstance(self.method, Reinforce)
        self.generators = [np.random.default_rng(seed) for seed in self.seeds]

    def advance(self, first: int, last: int, record_at: IntArray, threads: int) -> FloatArray:
        objectives = np.full((len(self.thetas), len(record_at)), np.nan)
        record, sizes = {t: i for i, t in enumerate(record_at.tolist())}, self.sizes(first, last)
        for run in np.flatnonzero(self.stopped_at < 0):
            theta = self.shaped(self.thetas[run])
            for t, size in enumerate(sizes, first):
                try:
                    objective, slope, direction = self._look(theta, t in record, run, threads)
                except UnderflowError:
                    raise diverged(t, SATURATED) from None
                if t in record:
                    objectives[run, record[t]] = objective
                if slope <= self.tolerance:
                    self.stopped_at[run] = t
                    break
                with np.errstate(all="ignore"):
                    theta += size * direction
                check_finite(self, theta, t + 1)
        return objectives

    def _look(
        self, theta: FloatArray, recorded: bool, run: Any, threads: int
    ) -> tuple[float, float, FloatArray]:
        """J and max|∇J|, where they are needed, and the direction of the step."""
        problem, method = self.problem, self.method
        if isinstance(method, NaturalAscent):
            exact = Evaluation(problem, *problem._solve(theta, Wanted.ADVANTAGE))
            return exact.objective, np.abs(exact.gradient).max(), natural_gradient(exact)
        objective, slope = np.nan, np.inf
        if recorded or isinstance(method, GradientAscent):
            objective, direction = problem.value_and_grad(theta)
            slope = np.abs(direction).max()
        if isinstance(method, Reinforce):
            amount = {
                "steps" if problem._solvers.compiled.class_count else "episodes": method.episodes
            }
            rng = self.generators[run]
            direction = estimate(
                problem, theta, method.estimator, rng=rng, workers=threads, **amount
            ).gradient
        return objective, slope, direction


class SampledRuns(Runs):
    """The loop is in the learner, and J is found afterwards for its snapshots, as one batch."""

    def open(self, limit: int) -> None:
        compiled, size = self.problem._solvers.compiled, self.thetas.shape[1]
        self.learner = sampling.Learner(
            self.problem._reachable, compiled.table, limit, compiled.gamma, compiled.entropy
        )
        self.padded = _padded(self.thetas)
        self.current = self.padded[:, :size]

    @abstractmethod
    def learn(self, first: int, last: int, record_at: IntArray, threads: int) -> Any: ...

    def advance(self, first: int, last: int, record_at: IntArray, threads: int) -> FloatArray:
        snapshots = self.learn(first, last, record_at - first, threads)
        check_finite(self, self.current, last)
        if snapshots is None:
            raise diverged(last, f"the episodes of one update passed {LONGEST_UPDATE:,} steps")
        going = self.stopped_at < 0
        self.thetas[going] = self.current[going]
        if self.tolerance < 0 or not len(record_at):
            return self.problem.objective(self.shaped(snapshots))
        objectives, gradients = self.problem.value_and_grad(self.shaped(snapshots))
        flat = np.abs(gradients).reshape(*objectives.shape, -1).max(2) <= self.tolerance
        for run in np.flatnonzero(going & flat.any(1)):
            i = flat[run].argmax()
            self.stopped_at[run], self.thetas[run] = record_at[i], snapshots[run, i]
        return objectives


def _padded(rows: FloatArray) -> FloatArray:
    return np.pad(rows, ((0, 0), (0, -rows.shape[1] % 4)))


class ReinforceRuns(SampledRuns):
    def prepare(self) -> None:
        setting = OnModel(self.problem, self.shaped(self.thetas[0]))
        self.rule, episodes = self.method.estimator._rule(setting), self.method.episodes
        if self.rule.coupling == 2 and episodes < 2:
            raise ModelError('The "leave_one_out" baseline needs episodes ≥ 2.')
        # The same for any starting theta, so that how runs are shared out changes nothing.
        plan = plan_episodes(
            OnModel(self.problem, np.zeros(self.problem.theta_shape)), self.rule, episodes, None
        )
        self.most = max(LONGEST_UPDATE, min(int(8 * plan.steps), plan.most))
        require_memory(100 * episodes + 40 * plan.steps, f"An update from {episodes:,} episodes")
        self.lazily = setting.table.cost > 200 * plan.steps
        self.step_cost = 60 * plan.steps + min(setting.table.cost, 200 * plan.steps)
        apart = episodes > 1 or self.rule.coupling or self.rule.by_cell is not None
        self.group = 1 if apart or setting.table.mask.size > 1e6 else GROUP
        if self.method.estimator._needs_model:
            self.step_cost += 2 * self.problem._solvers.current.cost + 2e4
        self.seeds = self.seeds[:: self.group].copy()
        self.open(plan.limit)

    def learn(self, first: int, last: int, record_at: IntArray, threads: int) -> Any:
        sizes = self.sizes(first, last)
        if not self.method.estimator._needs_model:
            return self._update(sizes, record_at, threads, self.rule)
        snapshots = []
        for t in range(last - first):  # each update needs its own policy's exact values
            check_finite(self, self.current, first + t)
            rule = replace(self.rule, baseline=self._values())
            now = record_at[record_at == t] - t
            snapshots.append(self._update(sizes[t : t + 1], now, 1, rule))
            if snapshots[-1] is None:
                return None
        return np.concatenate(snapshots, 1)

    def _update(self, sizes: FloatArray, record_at: IntArray, threads: int, rule: Rule) -> Any:
        episodes = self.method.episodes
        return self.learner.reinforce(
            self.padded,
            self.seeds,
            sizes,
            record_at,
            threads,
            rule,
            episodes,
            self.group,
            self.most,
            self.lazily,
        )

    def _values(self) -> FloatArray:
        """v as (times, runs·states)."""
        thetas = self.shaped(self.current)
        if self.problem._solvers.compiled.horizon:
            return np.hstack([OnModel(self.problem, theta).values("value") for theta in thetas])
        return self.problem._solve(thetas, Wanted.ADVANTAGE)[1].v.reshape(1, -1)


class ActorCriticRuns(SampledRuns):
    def prepare(self) -> None:
        compiled, states = self.problem._solvers.compiled, self.problem._reachable.states
        features, S = self.method.features, self.problem.mdp.n_states
        if features is None:
            self.features: Any = None
        elif features.ndim != 2 or features.shape[0] != S or not features.shape[1]:
            raise ModelError(
                f"The critic's features have shape {features.shape}, but must be ({S}, K)."
            )
        else:
            self.features = (
                Sparse.of("features", features).taken(states)
                if is_sparse(features)
                else features[states]
            )
        width = len(states) if features is None else features.shape[1]
        require_memory(16 * len(self.thetas) * width, "The critics")
        self.critics = _padded(np.zeros((len(self.thetas), width)))
        self.memories = np.tile([0.0, -1.0, 0.0], (len(self.thetas), 1))
        self.step_cost = (
            300
            + compiled.table.cost / compiled.table.observations
            + 3 * width * (features is not None)
        )
        self.open(compiled.horizon or NO_LIMIT)

    def learn(self, first: int, last: int, record_at: IntArray, threads: int) -> Any:
        sizes = step_sizes("critic_step_size", self.method.critic_step_size, first, last)
        snapshots = self.learner.actor_critic(
            self.padded, self.seeds, self.sizes(first, last), record_at, threads,
            self.features, sizes, self.critics, self.memories,
            self.problem._solvers.compiled.class_count > 0,
        )  # fmt: skip
        if not np.abs(self.critics).max() < 1e290:
            raise diverged(last, "the critic is no longer finite, so reduce critic_step_size too")
        return snapshots


def runs_for(problem: Problem, method: Method) -> type[Runs]:
    compiled = problem._solvers.compiled
    if isinstance(method, OnlineActorCritic):
        return ActorCriticRuns
    if isinstance(method, Reinforce):
        estimator = method.estimator
        wants_more = isinstance(estimator, ActionValue) or "optimal" in estimator._words
        return (
            SteppedRuns
            if compiled.class_count or (estimator._needs_model and wants_more)
            else ReinforceRuns
        )
    return (
        ExactRuns
        if compiled.careful_first and (isinstance(method, GradientAscent) or compiled.tabular)
        else SteppedRuns
    )
