"""Finite differences of the objective that know their own error."""

from dataclasses import dataclass

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.errors import holding_warnings
from fastpg.exact.problem import Problem
from fastpg.solvers.core import core_of
from fastpg.solvers.solution import Field, Wanted, solve_or_raise

RESOLUTION = 1e-6  # a pass needs the differences' error to be this share of their size
RANDOM_DIRECTIONS = 4


@dataclass(frozen=True)
class Slopes:
    """The derivative of J along each direction, and a bound on its error."""

    directions: FloatArray
    values: FloatArray
    errors: FloatArray

    def verdict(self, gradient: FloatArray, allowance: float) -> str:
        """`allowance` is the error that each entry of the gradient may have."""
        slack = allowance * np.abs(self.directions).sum(1)
        if (~(np.abs(self.directions @ gradient - self.values) <= self.errors + slack)).any():
            return "fail"
        resolved = self.errors <= np.maximum(RESOLUTION * np.abs(self.values).max(), slack)
        return "pass" if resolved.all() else "inconclusive"

    def gap(self, gradient: FloatArray) -> float:
        """The largest disagreement, relative to the largest derivative."""
        claimed = self.directions @ gradient
        size = max(np.abs(self.values).max(), np.abs(claimed).max())
        return float(np.abs(claimed - self.values).max() / size) if size else 0.0


def choose_directions(
    problem: Problem, exact: FloatArray, claimed: FloatArray, every: bool, rng: np.random.Generator
) -> FloatArray:
    """Rows that each move a logit by at most ½: the telling ones first, then the rest."""
    table, size = core_of(problem).table, len(exact)
    # A random direction has a small derivative in a large model, and hides one wrong entry.
    telling = [np.sign(exact)]
    if claimed is not exact:
        telling += [np.sign(claimed - exact), np.arange(size) == np.abs(claimed - exact).argmax()]
    count = RANDOM_DIRECTIONS if core_of(problem).solvers.first.cost < 1e8 else 2
    rest = np.eye(size) if every else rng.choice([-1.0, 1.0], (count, size))
    directions = np.vstack([*(row for row in telling if row.any()), rest])
    for row in directions:
        reach = np.abs(table.logits(row)).max()
        row *= 2.0 ** -np.ceil(np.log2(2 * reach)) if reach > 1e-290 else 1
    return directions


def central_differences(
    problem: Problem, theta: FloatArray, directions: FloatArray, step: float, slope: FloatArray
) -> Slopes:
    """Sixth-order differences, from steps h, h/2 and h/4. `slope` is roughly the gradient."""
    steps = step * np.array([1, 0.5, 0.25])
    offsets = np.concatenate([steps, -steps])[:, None]
    together = max(1, 2**21 // (6 * theta.size))
    reports = []
    for first in range(0, len(directions), together):
        thetas = theta.ravel() + offsets * directions[first : first + together, None]
        with holding_warnings():  # the bound on each J goes into the errors
            solution = solve_or_raise(core_of(problem).solvers, thetas, Wanted.OBJECTIVE_ONLY)[1]
        reports.append(solution.report.reshape(-1, 2, 3, solution.report.shape[1]))
    report = np.concatenate(reports)
    objective = report[..., Field.OBJECTIVE]
    second = (objective[:, 0] - objective[:, 1]) / (2 * steps)
    fourth = (4 * second[:, 1:] - second[:, :-1]) / 3
    # Adding a step rounds theta too.
    moved = (directions != 0) @ (
        2.0**-53 * (np.abs(theta.ravel()) + step * np.abs(directions).max(0)) * np.abs(slope)
    )
    noise = (
        report[..., Field.OBJECTIVE_ERROR].max((1, 2))
        + 2.0**-52 * np.abs(objective).max((1, 2))
        + moved
    )
    errors = np.abs(fourth[:, 0] - fourth[:, 1]) + 2 * noise / steps[-1]
    return Slopes(directions, (16 * fourth[:, 1] - fourth[:, 0]) / 15, errors)
