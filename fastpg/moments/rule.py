"""The one form that every estimator takes, for the sampler and for the exact moments."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np

from fastpg.arguments import as_instance
from fastpg.arrays import FloatArray
from fastpg.errors import ModelError
from fastpg.moments.setting import Setting

NEGLIGIBLE = 1e-12


class Coupling(IntEnum):
    """A baseline that comes from the batch's own returns."""

    NONE = 0
    BATCH_MEAN = 1
    LEAVE_ONE_OUT = 2

    def scale(self, episodes: int) -> float:
        """Leaving one out is subtracting the batch's mean, and then scaling by this."""
        if self != Coupling.LEAVE_ONE_OUT:
            return 1.0
        if episodes < 2:
            raise ModelError('The "leave_one_out" baseline needs at least 2 episodes.')
        return episodes / (episodes - 1)


COUPLINGS = {"batch_mean": Coupling.BATCH_MEAN, "leave_one_out": Coupling.LEAVE_ONE_OUT}


@dataclass(frozen=True)
class Rule:
    """The estimate is Σ_t score_discount^t ψ_t·weight_t.

    weight_t is `action_values` plus `by_cell`, if either is given. Otherwise it is the λ-return
    of r − shift less the baseline, which is also the critic that the λ-return bootstraps from.
    Tables have a time axis, of length 1 if they do not depend on time.
    """

    gamma: float
    score_discount: float
    objective_discount: float
    lam: float = 1.0
    shift: float = 0.0
    baseline: FloatArray | None = None  # (times, states)
    action_values: FloatArray | None = None  # (times, states, A)
    by_cell: FloatArray | None = None  # (O, A)
    bootstraps: bool = False  # from the baseline, after a recorded episode that was cut short
    exact: bool = False  # the critic stands for the true values, of which it is the rounding
    total: bool = False  # every step gets the weight of the first
    coupling: Coupling = Coupling.NONE

    @property
    def uses_returns(self) -> bool:
        return self.action_values is None

    @property
    def is_unbiased(self) -> bool:
        """Whether the policy gradient theorem gives its mean, but for a coupling's 1 − 1/N."""
        is_whole_return = (
            self.uses_returns and self.lam == 1 and self.gamma == self.objective_discount
        )
        discounts_scores = self.total or self.score_discount == self.objective_discount
        return discounts_scores and (self.exact or is_whole_return)

    @property
    def table(self) -> Any:
        """What the kernels subtract."""
        table = self.baseline if self.action_values is None else -self.action_values
        return None if table is None else np.ascontiguousarray(table)

    @property
    def lookahead(self) -> int:
        """The later steps that a weight depends on."""
        return steps_until_negligible(self.gamma * self.lam) + 1 if self.uses_returns else 0


class RuleSource(ABC):
    """An estimator, as far as the exact moments know it."""

    @abstractmethod
    def _rule(self, setting: Setting) -> Rule:
        """The estimator, in the one form that the sampler and the moments work with."""


def rule_for(estimator: object, setting: Setting) -> Rule:
    example = "one of fastpg.estimators, such as RewardToGo()"
    return as_instance("estimator", estimator, RuleSource, example)._rule(setting)  # type: ignore[type-abstract]


def steps_until_negligible(discount: float) -> int:
    if discount == 1:
        return 2**61
    return math.floor(math.log(NEGLIGIBLE) / math.log(discount)) + 1 if discount else 1
