"""The careful path for large models, and for several recurrent classes.

The values are kept in double-double. Each round shapes the rewards by them, which leaves the
Bellman residual with nothing to cancel, and solves for a correction.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastpg._kernels import exact
from fastpg.arrays import BoolArray, FloatArray
from fastpg.solvers.system import PolicySystem

EPS = 2.0**-53
ROUNDS = 12


class Solution(NamedTuple):
    """What the engine returns, over the chain's states. Leading axes are a batch."""

    report: FloatArray
    gradient: FloatArray
    probabilities: FloatArray
    occupancy: FloatArray
    v: FloatArray
    advantage: FloatArray


class Shaped(NamedTuple):
    q: FloatArray  # less the likeliest action's
    q_error: FloatArray
    residual: FloatArray
    doubt: FloatArray  # of the residual, from rounding π too


def _dot(x: FloatArray, y: FloatArray) -> float:
    """Without NumPy's BLAS, whose threads would spin against SciPy's."""
    return np.sum(x * y)


def _add(number: FloatArray, x: FloatArray | float) -> None:
    """number += x, for double-doubles (n, 2)."""
    high = number[:, 0] + x
    part = high - number[:, 0]
    low = (number[:, 0] - (high - part)) + (x - part) + number[:, 1]
    number[:, 0] = high + low
    number[:, 1] = low - (number[:, 0] - high)


class Refinement:
    def __init__(self, system: PolicySystem, wanted: "exact.Wanted") -> None:
        self.system, self.wanted, self.compiled = system, wanted, system.compiled
        self.n, self.gamma = system.model.n, system.compiled.gamma
        self.anchors = system.anchors if self.compiled.class_count else np.zeros(self.n, bool)
        self.signs = np.random.default_rng(0).choice([-1.0, 1.0], self.n)
        self._longest = 1 / (1 - self.gamma) if self.gamma < 1 else 0.0

    def solution(self) -> Solution:
        system, n = self.system, self.n
        gain, h = np.zeros((n, 2)), np.zeros((n + 1, 2))
        gain[:, 0] = self.compiled.offset
        if self.compiled.class_count:
            return self._average(h, gain)
        d, d_error = self._visits(system.model.start)
        mean = None if system.model.ends else lambda x: np.full(n, _dot(d, x) / d.sum())
        shaped = self._polish(h, gain, np.ones(n, bool), d, mean)
        report, gradient, advantage = self._conclude(shaped.q, shaped.q_error, d, d_error)
        v = h[:-1].sum(1) + (0 if mean is None else gain[0].sum() / (1 - self.gamma))
        size = _dot(system.model.start, abs(h[:-1, 0])) + abs(gain[0, 0]) * d.sum()
        report[exact.Field.OBJECTIVE] = _dot(system.model.start, v)
        report[exact.Field.OBJECTIVE_ERROR] = (
            _dot(d, abs(shaped.residual) + shaped.doubt) + 8 * EPS * size
        )
        return Solution(report, gradient, system.pi, d, v, advantage)

    def _average(self, h: FloatArray, gain: FloatArray) -> Solution:
        """Each class's own gradient, plus that of an episode paid each class's gain on entering."""
        system, recurrent = self.system, self.system.recurrent
        visits, visit_error = self._visits(system.departures())
        own = system.per_class(visits, visits)
        own_error = system.per_class(visit_error + own * system.class_sums(visit_error), visits)
        entered, entered_error = system.model.start, np.zeros(self.n)
        if not recurrent.all():
            entered, entered_error = self._visits(entered)
        absorbing = self.anchors | recurrent.all()
        share = system.class_sums(entered * absorbing)
        d = own * share
        d_error = own_error * share + own * system.class_sums(entered_error * absorbing)

        def mean(x: FloatArray) -> FloatArray:
            return system.class_sums(own * x)

        shaped = self._polish(h, gain, recurrent, d, mean)
        _add(h[:-1], -mean(h[:-1, 0]))
        gain_error = mean(abs(shaped.residual) + shaped.doubt)
        q, q_error, weight, weight_error = shaped.q, shaped.q_error, d, d_error
        if not recurrent.all():
            ahead = np.concatenate([gain, [[0, 0]]])
            entry = self._polish(ahead, None, ~recurrent, entered)
            swings = [gain_error * self.anchors * signs for signs in (1, self.signs)]
            slack = entry.q_error + sum(self._effect(system.solve(x, 1)) for x in swings)
            q, q_error = np.where(recurrent[:, None], (q, q_error), (entry.q, slack))
            weight, weight_error = np.where(recurrent, (d, d_error), (entered, entered_error))
        report, gradient, advantage = self._conclude(q, q_error, weight, weight_error)
        if not recurrent.all() and self.wanted >= exact.Wanted.DETAILS:
            q = self._polish(h, ahead[:-1].copy(), ~recurrent, entered).q
            q = (
                q - np.sum(system.action_probabilities * q, 1, keepdims=True)
            ) * system.model.available
            advantage[~recurrent] = q[~recurrent]
        report[exact.Field.OBJECTIVE] = _dot(d, gain.sum(1))
        report[exact.Field.OBJECTIVE_ERROR] = _dot(d, gain_error) + _dot(d_error, abs(gain[:, 0]))
        return Solution(report, gradient, system.pi, d, h[:-1].sum(1), advantage)

    def _conclude(self, *arrays: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        q, q_error, weight, weight_error = map(np.ascontiguousarray, arrays)
        return self.system.space().conclude(q, q_error, weight, weight_error, self.wanted)

    def _polish(
        self,
        h: FloatArray,
        gain: FloatArray | None,
        among: BoolArray,
        weight: FloatArray,
        mean: Callable[[FloatArray], FloatArray] | None = None,
    ) -> Shaped:
        """Refine h in place on these states, and with `mean`, the gain. No gain: no rewards."""
        system, free, previous = self.system, among & ~self.anchors, np.inf
        paid, gain = gain is not None, np.zeros((self.n, 2)) if gain is None else gain
        stake = (
            (weight * among)[:, None]
            * system.action_probabilities
            * (1 - system.action_probabilities + EPS)
        )
        for attempt in range(ROUNDS):
            q, q_error, residual, doubt, noise = system.space().shape_rewards(h, gain, paid)
            if mean:
                _add(gain, shift := mean(residual))
                residual = residual - shift
                doubt = doubt + EPS * abs(shift)
            if attempt:
                slack = self.gamma * system.ahead(self._bound((abs(residual) + doubt) * free))
                error = (stake * slack).max()
                settled = error <= 1e-13 * (stake * abs(q)).max() and (
                    self.wanted < exact.Wanted.DETAILS or slack.max() <= 1e-12 * abs(q).max()
                )
                if settled or attempt == ROUNDS - 1 or not error < previous / 4:
                    break
                previous = error
            for part in system.solve_in_parts(residual * free, self.gamma, tolerance=1e-10):
                _add(h[:-1], part * free)

        # A bound on the effect of π's rounding would grow as 1/(1 − γ), though a change that all
        # states share moves no advantage. So try two patterns of it, and see what they move.
        for probe in (noise * among, noise * among * self.signs):
            probe = (probe - mean(probe) if mean else probe) * free
            x, level = system.solve_in_parts(probe, self.gamma, tolerance=1e-3)
            slack += self._effect(x + level if system.model.ends else x)
        q_error += slack + system.solver.rounding * EPS * abs(q)
        return Shaped(q, q_error, residual, doubt + noise)

    def _effect(self, change: FloatArray) -> FloatArray:
        """What a change in the values does to the advantages, with a margin."""
        ahead = self.system.ahead(change)
        return 4 * abs(ahead - np.sum(self.system.action_probabilities * ahead, 1, keepdims=True))

    def _bound(self, size: FloatArray) -> FloatArray:
        """A bound on M⁻¹·size."""
        if self.system.solver.iterative:
            return np.full(self.n, size.max() * self._longest_stay())
        return self.system.solve_in_parts(size, self.gamma)[0]

    def _longest_stay(self) -> float:
        """A bound on the entries of M⁻¹·1."""
        if not self._longest:
            steps, level = self.system.solve_in_parts(np.ones(self.n), 1, tolerance=0.01)
            self._longest = 1.1 * (steps.max() + level)
        return self._longest

    def _visits(self, source: FloatArray) -> tuple[FloatArray, FloatArray]:
        """M⁻ᵀ·source, and its error."""
        system, error, was_iterative = self.system, np.inf, self.system.solver.iterative
        d = np.zeros((self.n, 2))
        d[:, 0] = system.solve_in_parts(source, self.gamma, True)[0]
        longest = self._longest_stay() if system.solver.iterative else 0
        for attempt in range(ROUNDS):
            if not system.solver.iterative:
                if was_iterative:  # it has stalled since, and elimination has taken over
                    return self._visits(source)
                error = 0  # elimination keeps every entry's digits
                break
            residual, previous = system.space().imbalance(source, d), error
            error = abs(residual).sum() * longest
            if error < 1e-14 * d[:, 0].mean() or not error < previous / 4 or attempt == ROUNDS - 1:
                break
            _add(d, system.solve_in_parts(residual, self.gamma, True, 1e-10)[0])
        visits = np.maximum(d[:, 0], 0)
        steps = np.count_nonzero(visits > 1e-290) if self.compiled.class_count else visits.sum()
        steps = min(steps, self.compiled.depth)
        steps += min(self.n, 4096) / 2  # equal flows round alike, and then their errors add up
        return visits, error + visits * EPS * (system.solver.rounding + steps / 2)
