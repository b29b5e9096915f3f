"""A Rule on a model, in the form that its exact moments are computed from.

Everything is centred. A step's weight is written as its state's mean, plus a sum of terms ε that
each have mean 0 given the past; and ε is `surprise(s, o, a)` plus the noise η of the outcome. Let
m(s) be the estimate's mean from s on, and x(s) its covariance with the later ε. Then

    E[ĝ²] = Σ_t Σ own·ψ² + 2·ψ·(by_mean·E[m′] + by_noise·E[η·m′] + by_cross·E[x′])

over each time's choices, for weights that `Weights` holds.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastpg._kernels import sampling
from fastpg.arrays import FloatArray
from fastpg.model.scores import score_matrix
from fastpg.moments.rule import Rule
from fastpg.moments.setting import OnModel
from fastpg.resources import require_memory


class Weights(NamedTuple):
    """The first five are (T, choices, A), and include the chance of the choice."""

    own: FloatArray
    by_mean: FloatArray
    by_noise: FloatArray
    by_cross: FloatArray
    cross_source: FloatArray  # x = E[ψ·cross_source] + coupling·E[ε·m′] + cross_discount·E[x′]
    coupling: float
    cross_discount: float


class Noise(NamedTuple):
    by_outcome: FloatArray  # Pr(s′|s, a)·η, as (T, outcomes)
    variance: FloatArray  # of η, as (T, n, A)


class Decomposition:
    def __init__(self, setting: OnModel, rule: Rule) -> None:
        self.setting, self.rule, self.timeline = setting, rule, setting.timeline
        timeline, model = self.timeline, setting.model
        self.kappa = rule.gamma * rule.lam * rule.uses_returns
        self.weight = rule.gamma if rule.total else rule.score_discount
        require_memory(128 * timeline.steps * timeline.chance.size, "The exact moments")
        shape = (timeline.steps, model.n)
        baseline = np.zeros(shape) if rule.baseline is None else rule.baseline
        exact = rule.exact and not setting.average
        by_cell = setting.bonus if rule.uses_returns else rule.by_cell
        extra = 0.0 if by_cell is None else by_cell[timeline.seen]
        if rule.action_values is not None and not exact:
            potential = np.zeros(shape)
            delta = np.broadcast_to(rule.action_values, (*shape, model.actions))
            u = timeline.mean(delta[:, timeline.state] + extra)
        else:
            # A return is any potential plus the sum of its TD errors; the values make those small.
            whole = exact or (rule.lam == 1 and not setting.average)
            potential = setting.values("value") if whole else np.broadcast_to(baseline, shape)
            delta = sampling.residuals(model, rule.gamma, potential, timeline.later(potential))
            delta -= rule.shift
            carry = rule.gamma if whole else self.kappa
            u = timeline.backward(timeline.mean(delta[:, timeline.state] + extra), carry)
            self._potential, self._carried = potential, carry * timeline.later(u)
            delta += timeline.ahead(self._carried)
        self.centred_td = delta[:, timeline.state] + extra - u[:, timeline.state, None]
        # E[weight | s]
        self.level = (potential - (baseline[:1] if rule.total else baseline)) + u * (not exact)

    @cached_property
    def noise(self) -> Noise:
        model, timeline = self.setting.model, self.timeline
        shape = timeline.steps, len(model.outcomes.value)
        require_memory(40 * shape[0] * shape[1], "The exact variance")
        if not self.rule.uses_returns:
            return Noise(np.zeros(shape), np.zeros((timeline.steps, *model.reward.shape)))
        by_outcome, later = np.empty(shape), timeline.later(self._potential)
        variance = sampling.residuals(
            model, self.rule.gamma, self._potential, later, self._carried, by_outcome
        )
        return Noise(by_outcome, variance)

    def visits(self, discount: float) -> FloatArray:
        if self.setting.average:
            return self.setting.start[None]
        return self.timeline.forward(self.setting.start, discount)

    def chosen(self, by_state: FloatArray) -> FloatArray:
        return by_state[:, self.timeline.state, None]

    def mean(self) -> FloatArray:
        terms = (self.chosen(self.visits(self.weight)) * self.centred_td).sum(0)
        sums = self.timeline.by_observation(terms * self.timeline.chance)
        return (self.scores.T @ sums.ravel()).reshape(self.setting.table.shape)

    @cached_property
    def scores(self) -> Any:
        return score_matrix(self.setting.table, self.setting.system.pi)

    @cached_property
    def _weight_variance(self) -> FloatArray:
        """The variance of a weight, given its choice."""
        timeline, squared = self.timeline, self.kappa**2
        noise = self.noise.variance[:, timeline.state]
        q = timeline.backward(timeline.mean(self.centred_td**2 + noise), squared)
        return noise + squared * timeline.ahead(timeline.later(q))[:, timeline.state]

    def weights(self) -> Weights:
        if self.rule.total:
            return self._total_weights()
        w, centred_td = self.weight, self.centred_td
        mass = self.chosen(self.visits(w * w)) * self.timeline.chance
        expected = centred_td + self.chosen(self.level)
        return Weights(
            mass * (expected**2 + self._weight_variance),
            w * mass * expected,
            w * mass,
            w * self.kappa * mass,
            self.timeline.chance * (expected * centred_td + self._weight_variance),
            w,
            w * self.kappa,
        )

    def _arriving(self, by_choice: FloatArray, by_noise: FloatArray, power: int = 1) -> FloatArray:
        """E[by_choice + by_noise·η^power] over the steps that lead into each state, as (T, n)."""
        timeline, outcomes = self.timeline, self.setting.model.outcomes
        flow = timeline.arrivals(timeline.by_state(timeline.chance * by_choice))
        weights, links = timeline.by_state(timeline.chance * by_noise), outcomes.csr.T
        for row, weight, noise in zip(flow, weights, self.noise.by_outcome, strict=True):
            links.data = noise if power == 1 else noise * noise / outcomes.value
            row += (links @ weight.ravel())[:-1]
        return flow

    def past(self, discount: float) -> FloatArray:
        """E[discount^t·H] in each state, where H is the total return's centred past."""
        mass = self.chosen(self.visits(discount * self.weight))
        inflow = discount * self._arriving(mass * self.centred_td, mass)
        return self.timeline.forward(self.setting.start * self.level[0], discount, inflow)

    def _total_weights(self) -> Weights:
        """n3, n1 and n2 are E[γ^2t], E[γ^t·H] and E[H²] in each state."""
        timeline, gamma, centred_td = self.timeline, self.weight, self.centred_td
        chance, first = timeline.chance, self.setting.start * self.level[0] ** 2
        n3, n1 = self.chosen(self.visits(gamma**2)), self.chosen(self.past(gamma))
        inflow = self._arriving(
            2 * n1 * centred_td + n3 * centred_td**2, 2 * (n1 + n3 * centred_td)
        )
        n2 = self.chosen(timeline.forward(first, 1.0, inflow + self._arriving(0 * n3, n3, 2)))
        square = centred_td**2 + self._weight_variance
        return Weights(
            chance * (n2 + 2 * n1 * centred_td + n3 * square),
            chance * 2 * gamma * (n1 + n3 * centred_td),
            chance * 2 * gamma * n3,
            chance * gamma**2 * n3,
            chance * square,
            2 * gamma,
            gamma**2,
        )
