"""`moments` and `optimal_baseline`: an estimator's bias and variance, without sampling."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastpg.arguments import as_count
from fastpg.arrays import FloatArray
from fastpg.errors import ModelError
from fastpg.exact.problem import Problem
from fastpg.moments.baseline import best_baseline
from fastpg.moments.decomposition import Decomposition
from fastpg.moments.setting import OnModel
from fastpg.moments.tabular import cross_terms_for
from fastpg.resources import require_memory
from fastpg.sampling.estimators import Estimator, RewardToGo, TotalReturn, as_estimator


class Moments:
    """The exact moments of an estimator's mean over `episodes` episodes.

    `mean`, `bias` and `variance` are shaped like theta, and `mse` is E‖estimate − ∇J‖². Where no
    exact variance is implemented, asking for one raises a `ModelError` that says so.
    """

    def __init__(self, setting: OnModel, estimator: Estimator, episodes: int) -> None:
        rule = estimator._rule(setting)
        self._decomposition, self._episodes, self._missing = (
            Decomposition(setting, rule),
            episodes,
            "",
        )
        self.mean: FloatArray = self._decomposition.mean()
        if setting.average:
            self._missing = f"{estimator} under AverageReward"
        elif rule.coupling:
            self._missing = f"{estimator}, which couples the episodes"
            if rule.coupling == 1:  # each episode's own return is in its baseline
                self.mean *= 1 - 1 / episodes
            elif episodes < 2:
                raise ModelError('The "leave_one_out" baseline needs episodes ≥ 2.')
        self.bias: FloatArray = self.mean - setting.evaluation.gradient

    def _second_moment(self, outer: bool) -> FloatArray:
        if self._missing:
            raise ModelError(
                f"No exact variance is implemented for {self._missing}. Its `mean` and `bias` are "
                "exact, and `estimate` gives a standard error."
            )
        return cross_terms_for(self._decomposition).second_moment(
            self._decomposition.weights(), outer
        )

    @cached_property
    def variance(self) -> FloatArray:
        spread = self._second_moment(False).reshape(self.mean.shape) - self.mean**2
        return np.maximum(spread, 0) / self._episodes

    @property
    def mse(self) -> float:
        return float(self.variance.sum() + np.sum(self.bias**2))

    def covariance(self) -> FloatArray:
        """The covariance matrix of the flattened estimate."""
        require_memory(32 * self.mean.size**2, f"The covariance of {self.mean.size:,} entries")
        return (self._second_moment(True) - np.outer(self.mean, self.mean)) / self._episodes

    def __repr__(self) -> str:
        mean, bias = np.linalg.norm(self.mean), np.linalg.norm(self.bias)
        text = f"Moments(‖mean‖={mean:.6g}, ‖bias‖={bias:.3g}"
        try:
            return f"{text}, total variance={self.variance.sum():.6g})"
        except ModelError:
            return f"{text}, no exact variance)"


def moments(
    problem: Problem, theta: ArrayLike, estimator: Estimator, *, episodes: int = 1
) -> Moments:
    """The exact mean, bias and variance of an estimator."""
    return Moments(OnModel(problem, theta), as_estimator(estimator), as_count("episodes", episodes))


def optimal_baseline(problem: Problem, theta: ArrayLike, estimator: Estimator) -> Any:
    """The baseline with the least total variance: (S,), or a number for `TotalReturn`."""
    setting = OnModel(problem, theta)
    if isinstance(estimator, TotalReturn):
        return best_baseline(setting, TotalReturn()._rule(setting))
    if isinstance(estimator, RewardToGo):
        return best_baseline(setting, RewardToGo(None, estimator.discount_scores)._rule(setting))
    raise ModelError(f"estimator must be TotalReturn() or RewardToGo(), not {estimator!r}.")
