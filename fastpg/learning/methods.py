"""The methods of `optimize`.

A step size is a number, a function of the step's index (from 0), or a list with one for each step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import as_count, as_finite, as_number, shown
from fastpg.arrays import FloatArray, frozen
from fastpg.errors import ModelError
from fastpg.model.sparse import is_sparse
from fastpg.sampling.estimators import Estimator, RewardToGo, as_estimator

Schedule: TypeAlias = float | Callable[[int], float] | ArrayLike


def _schedule(name: str, schedule: Any) -> Any:
    if callable(schedule):
        return schedule
    sizes = as_finite(name, schedule)
    if sizes.ndim > 1 or (sizes < 0).any():
        raise ModelError(
            f"{name} must be a number ≥ 0, a list or a function of the step, not {shown(schedule)}."
        )
    return frozen(sizes.copy()) if sizes.ndim else float(sizes)


def step_sizes(name: str, schedule: Any, first: int, last: int) -> FloatArray:
    if callable(schedule):
        values = [schedule(t) for t in range(first, last)]
        if not all(type(x) is float and 0 <= x < np.inf for x in values):
            values = [as_number(f"{name}({t})", x, 0) for t, x in enumerate(values, first)]
        return np.array(values, np.float64)
    if np.ndim(schedule) and len(schedule) < last:
        raise ModelError(f"{name} lists {len(schedule):,} sizes, fewer than the steps.")
    return schedule[first:last] if np.ndim(schedule) else np.full(last - first, schedule)


@dataclass(frozen=True, eq=False)
class Method:
    """What the methods share: a step size."""

    step_size: Schedule

    def __post_init__(self) -> None:
        vars(self).update(step_size=_schedule("step_size", self.step_size))


@dataclass(frozen=True, eq=False)
class GradientAscent(Method):
    """theta += step_size·∇J, with the exact gradient."""


@dataclass(frozen=True, eq=False)
class NaturalAscent(Method):
    """theta += step_size·F⁺∇J, with the exact natural gradient."""


@dataclass(frozen=True, eq=False)
class Reinforce(Method):
    """theta += step_size·(the estimator's mean over `episodes` fresh episodes).

    Under average reward, `episodes` counts steps.
    """

    estimator: Estimator = field(default_factory=RewardToGo)
    episodes: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(
            estimator=as_estimator(self.estimator), episodes=as_count("episodes", self.episodes)
        )


@dataclass(frozen=True, eq=False)
class OnlineActorCritic(Method):
    """After each transition, move the critic and the policy by its TD error δ.

    The critic is linear in `features` (S, K), by default a table, and starts at 0. Under average
    reward it also learns the gain, at the critic's step size. With γ < 1 an episode restarts with
    probability 1 − γ at each step, which takes the place of the γ^t on the scores.
    """

    critic_step_size: Schedule
    features: Any = None

    def __post_init__(self) -> None:
        super().__post_init__()
        vars(self).update(critic_step_size=_schedule("critic_step_size", self.critic_step_size))
        if is_sparse(self.features):
            as_finite("features", self.features.tocoo().data)
            vars(self).update(features=self.features.copy())
        elif self.features is not None:
            vars(self).update(features=frozen(as_finite("features", self.features).copy()))
