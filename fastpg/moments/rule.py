"""The one form that every estimator takes, for the sampler and for the exact moments."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray

NEGLIGIBLE = 1e-12
COUPLINGS = {"batch_mean": 1, "leave_one_out": 2}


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
    coupling: int = 0  # see COUPLINGS

    @property
    def uses_returns(self) -> bool:
        return self.action_values is None

    @property
    def table(self) -> Any:
        """What the kernels subtract."""
        table = self.baseline if self.action_values is None else -self.action_values
        return None if table is None else np.ascontiguousarray(table)

    @property
    def lookahead(self) -> int:
        """The later steps that a weight depends on."""
        return steps_until_negligible(self.gamma * self.lam) + 1 if self.uses_returns else 0


def steps_until_negligible(discount: float) -> int:
    if discount == 1:
        return 2**61
    return math.floor(math.log(NEGLIGIBLE) / math.log(discount)) + 1 if discount else 1
