"""Where an estimator is used: on a problem, whose exact values it may ask for, or on recordings."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.errors import ModelError
from fastpg.exact.evaluation import Evaluation
from fastpg.exact.problem import as_problem
from fastpg.model.policies import entropy_rewards
from fastpg.model.validation import LARGEST_REWARD
from fastpg.solvers.system import PolicySystem
from fastpg.solvers.timeline import Timeline


class OnModel:
    """One policy on one problem. Tables come out over the chain's states, with a time axis."""

    def __init__(self, problem: Any, theta: Any) -> None:
        self.problem = as_problem(problem)
        self.compiled = self.problem._solvers.compiled
        self.model, self.table = self.compiled.model, self.compiled.table
        self.theta = self.table.read(theta).copy()
        self.gamma, self.average = self.compiled.gamma, self.compiled.class_count > 0
        if self.compiled.class_count > 1:
            raise ModelError(
                f"AverageReward is sampled from the stationary distribution, but this model can "
                f"reach {self.compiled.class_count} recurrent classes. Start in one, or use Discounted."
            )

    @cached_property
    def evaluation(self) -> Evaluation:
        return self.problem.evaluate(self.theta)

    @cached_property
    def system(self) -> PolicySystem:
        return PolicySystem(self.problem._solvers, self.theta)

    @cached_property
    def timeline(self) -> Timeline:
        return Timeline(self.system)

    @cached_property
    def bonus(self) -> FloatArray:
        return entropy_rewards(self.table, self.theta, self.compiled.entropy)

    @property
    def start(self) -> FloatArray:
        return self.evaluation._solution.occupancy[0] if self.average else self.model.start

    @property
    def gain(self) -> float:
        return self.evaluation.objective if self.average else 0.0

    @property
    def never_ends(self) -> bool:
        return not self.compiled.horizon and (not self.model.ends or bool(self.model.endless.any()))

    def values(self, _word: str) -> FloatArray:
        if not self.compiled.horizon:
            return self.evaluation._solution.v
        table = np.empty((self.compiled.horizon, self.model.n))
        self.system.space().sweep(table)
        return table

    def action_values(self) -> tuple[FloatArray, FloatArray | None]:
        """Q without this step's entropy, and that entropy by observation and action."""
        later = self.timeline.later(self.values("exact"))
        q = self.model.reward - self.gain + self.gamma * self.timeline.ahead(later)
        return q, self.bonus if self.compiled.entropy else None

    def optimal(self, find: Callable[["OnModel"], Any]) -> Any:
        return find(self)

    def read(self, name: str, table: FloatArray, by_action: bool = False) -> FloatArray:
        mdp, horizon = self.problem.mdp, self.compiled.horizon
        shape = (mdp.n_states, mdp.n_actions)[: 1 + by_action]
        if table.shape not in [(), shape, (horizon or -1, *shape)]:
            timed = f" or {horizon, *shape}" * bool(horizon)
            raise ModelError(f"{name} has shape {table.shape}, but must be {shape}{timed}.")
        table = np.broadcast_to(table, table.shape or shape).reshape(-1, *shape)
        return check_finite_table(name, table[:, self.model.states])


def check_finite_table(name: str, table: FloatArray) -> FloatArray:
    if not (np.abs(table) <= LARGEST_REWARD).all():
        raise ModelError(
            f"{name} must be finite, and within ±{LARGEST_REWARD:g}, at every state that is "
            "visited."
        )
    return table
