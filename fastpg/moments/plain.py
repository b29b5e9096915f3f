"""The moments by their plain recursions, in decimals: the last rung of the ladder.

Let δ be a step's TD error, U = δ + κ·U′ its weight, and ĝ = ψ·U + w·ĝ′ the estimate from that step
on. A prime means the next step. Each moment of U and ĝ from a state is then a value function, whose
reward is made of the lower moments. These raw moments cancel, which more digits cure.
"""

from collections.abc import Callable
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from fastpg.arrays import IntArray
from fastpg.model.scores import centred
from fastpg.model.sparse import Sparse
from fastpg.moments.rule import Rule
from fastpg.solvers.compiled import CompiledProblem
from fastpg.solvers.decimals import (
    Decimals,
    DecimalSystem,
    add_by,
    as_decimals,
    decimal_features,
    ratio,
)

NO_SCORES = 1e-290  # where the scores' mean square is below this, any baseline will do


def cost(compiled: CompiledProblem, outer: bool = False) -> float:
    """The multiply-adds that the second moments take, roughly."""
    model, size = compiled.model, compiled.table.size
    steps = len(model.outcomes.value) * len(model.observation_matrix.value) / model.n
    each = 20 * steps * compiled.horizon if compiled.horizon else 20 * steps + 5 * model.n**2
    return each * size * (size / 3 if outer else 1)


class _Steps:
    """Every step that can happen: a state, an observation, an action and an outcome.

    Tables by step are (T, steps, K), and by state (T, n, K), where an axis may have length 1.
    """

    def __init__(self, system: DecimalSystem, rule: Rule) -> None:
        model, A, gamma = system.model, system.model.actions, Decimal(rule.gamma)
        self.system, self.gamma = system, gamma
        self.kappa = gamma * Decimal(rule.lam if rule.uses_returns else 0)
        self.w = gamma if rule.total else Decimal(rule.score_discount)
        by_state = Sparse(model.outcomes.start[::A], system.to, model.outcomes.value, 0)
        first, outcome = by_state.entries_of(system.state)
        choice = np.repeat(np.arange(len(system.state)), np.diff(first))
        self.state, self.to, action = (
            system.state[choice],
            system.to[outcome],
            system.pair[outcome] % A,
        )
        self.cell = system.seen[choice], action
        self.chance = (system.chance[choice, action] * system.p[outcome])[:, None]
        bonus = system.bonus[self.cell]
        self.reward = (system.outcome_rewards[outcome] + bonus)[None, :, None]

        values = system.values() if rule.exact else None
        baseline = as_decimals(np.zeros((1, model.n)) if rule.baseline is None else rule.baseline)
        baseline = np.broadcast_to(baseline if values is None else values, (system.steps, model.n))
        self.baseline = baseline[:, :, None]
        if rule.uses_returns:
            self.delta = self.reward - Decimal(rule.shift) + gamma * self.next(self.baseline)
            self.delta -= self.baseline[:, self.state]
        elif values is not None:
            self.delta = (system.action_values(values)[:, self.state, action] + bonus)[:, :, None]
        else:
            extra = 0 if rule.by_cell is None else as_decimals(rule.by_cell)[self.cell]
            self.delta = (as_decimals(rule.action_values)[:, self.state, action] + extra)[
                :, :, None
            ]

    @cached_property
    def psi(self) -> Decimals:
        features = decimal_features(self.system.compiled.table).transpose(2, 0, 1)
        return centred(self.system.pi, features).transpose(1, 2, 0)[self.cell][None]

    def next(self, by_state: Decimals) -> Decimals:
        """By step: the table at the next state and time, which is 0 once the episode has ended."""
        later = self.system.later(by_state)
        return np.concatenate([later, 0 * later[:, :1]], 1)[:, self.to]

    def summed(self, index: IntArray, by_step: Decimals) -> Decimals:
        chance = self.chance.reshape(-1, *[1] * (by_step.ndim - 2))
        sums = add_by(index, (chance * by_step).swapaxes(0, 1), self.system.model.n + 1)
        return np.broadcast_to(
            sums[:-1].swapaxes(0, 1), (self.system.steps, *sums[:-1].shape[:1], *sums.shape[2:])
        )

    def value(self, reward: Decimals, discount: Decimal) -> Decimals:
        return self.system.total(self.summed(self.state, reward), discount)

    def at_start(self, by_state: Decimals) -> Decimals:
        return np.tensordot(self.system.start, by_state[0], 1)

    def weight(self, delta: Decimals) -> Decimals:
        """E[U | step], for U = delta + κ·U′."""
        return delta + self.kappa * self.next(self.value(delta, self.kappa))

    def weight_squared(self, delta: Decimals, weight: Decimals) -> Decimals:
        """E[U² | step]."""
        own = delta * (2 * weight - delta)
        return own + self.kappa**2 * self.next(self.value(own, self.kappa**2))


def mean_by_logit(rule: Rule, system: DecimalSystem, _logits: Decimals) -> tuple[Decimals]:
    steps, (O, A) = _Steps(system, rule), system.pi.shape
    visits = system.visits(system.gamma if system.compiled.class_count else steps.w) * system.scale
    terms = (visits[:, steps.state, None] * steps.chance * steps.weight(steps.delta)).sum(0)[:, 0]
    sums = add_by(steps.cell[0] * A + steps.cell[1], terms, O * A).reshape(O, A)
    return (sums - system.pi * sums.sum(1, keepdims=True),)


def variance(rule: Rule, outer: bool, system: DecimalSystem, _logits: Decimals) -> tuple[Decimals]:
    """Of each entry, or with `outer` the covariance."""

    def times(a: Decimals, b: Decimals) -> Decimals:
        if not outer:
            return a * b
        product = a[..., :, None] * b[..., None, :]
        return (product + product.swapaxes(-1, -2)) / 2

    steps = _Steps(system, rule)
    psi, w, kappa = steps.psi, steps.w, steps.kappa
    delta = steps.reward if rule.total else steps.delta
    u = steps.weight(delta)
    squared = steps.weight_squared(delta, u)
    m = steps.value(psi * u, w)  # E[ĝ]
    m_next = steps.next(m)
    if rule.total:
        # With Z = ψ + Z′ and G = r + γ·G′, these are E[Z·G²], E[Z²], E[Z²·G] and E[Z²·G²].
        zgg = steps.next(steps.value(psi * squared + 2 * w * delta * m_next, w * w))
        zz, zzg = _total_return_moments(steps, times, u, m_next)
        r = delta[..., None] if outer else delta
        source = times(psi, psi * squared + 2 * w * (2 * delta * m_next + w * zgg))
        second = steps.value(source + r * (r * steps.next(zz) + 2 * w * steps.next(zzg)), w * w)
        b = steps.baseline[:1, ..., None] if outer else steps.baseline[:1]
        second = second[:1] - 2 * b * zzg[:1] + b * b * zz[:1]
    else:
        x = steps.next(steps.value(psi * squared + w * delta * m_next, w * kappa))  # E[ĝ′·U′]
        second = steps.value(
            times(psi, psi * squared + 2 * w * (delta * m_next + kappa * x)), w * w
        )
    return (steps.at_start(second) - times(steps.at_start(m), steps.at_start(m)),)


def _total_return_moments(
    steps: _Steps, times: Callable[[Decimals, Decimals], Decimals], u: Decimals, m_next: Decimals
) -> tuple[Decimals, Decimals]:
    """E[Z²] and E[Z²·G] from each state."""
    psi, gamma = steps.psi, steps.gamma
    zz = steps.value(times(psi, psi), Decimal(1))
    reward = steps.reward.reshape(*steps.reward.shape, *[1] * (zz.ndim - 3))
    source = times(psi, psi * u + 2 * gamma * m_next) + reward * steps.next(zz)
    return zz, steps.value(source, gamma)


def best_baseline(rule: Rule, system: DecimalSystem, _logits: Decimals) -> tuple[Any]:
    steps = _Steps(system, rule)
    psi, w, u = steps.psi, steps.w, steps.weight(steps.reward)
    m_next, values = steps.next(steps.value(psi * u, w)), system.values()[0]
    if rule.total:
        moments = _total_return_moments(steps, np.multiply, u, m_next)
        bottom, top = (steps.at_start(x).sum() for x in moments)
        return (top / bottom if bottom > Decimal(NO_SCORES) else system.start @ values,)
    visits, discount = system.visits(w * w)[:, :, None], w * steps.kappa
    # The earlier scores whose weights reach this step, as they arrive in each state.
    arriving = discount * steps.summed(steps.to, visits[:, steps.state] * psi)
    if system.compiled.horizon:
        arriving = np.concatenate([0 * arriving[:1], arriving[:-1]])
    trace = system.total(arriving, discount, forward=True)
    top = visits * steps.summed(steps.state, psi * (psi * u + w * m_next))
    top = (top + trace * steps.summed(steps.state, psi * u)).sum((0, 2))
    bottom = (visits * steps.summed(steps.state, psi * psi)).sum((0, 2))
    has_scores = bottom > Decimal(NO_SCORES)
    return (np.where(has_scores, ratio(top, bottom), values),)
