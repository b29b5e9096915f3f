"""Every public quantity of one problem, held against the oracle."""

import warnings
from functools import partial
from typing import NamedTuple

import numpy as np
from oracle import LongDouble, Multiprecision, Oracle, about_likeliest

import fastpg as pg
from fastpg.estimators import ActorCritic, RewardToGo, TotalReturn


class Result(NamedTuple):
    error: float  # relative to the quantity's own size
    warned: bool


def relative_to(zero, found, truth, terms=0.0):
    """Relative to the largest entry, or to the largest term where those may cancel."""
    truth = np.asarray(truth).astype(float)
    error, size = np.abs(found - truth).max(), max(np.abs(truth).max(), float(terms))
    return float(np.nan_to_num(error / size, nan=np.inf)) if size > zero else 1.0 * (error > 1e-20)


class Trial:
    """Each method returns one quantity's error, or None if the problem has no such quantity."""

    QUANTITIES = (
        "objective", "gradient", "occupancy", "v", "advantage", "optimal", "hessian", "fisher",
        "natural_gradient", "compatible_critic", "mean", "variance", "optimal_baseline",
    )  # fmt: skip

    def __init__(self, case):
        self.case, self.problem, self.rng = case, case.problem(), np.random.default_rng(0)
        self.is_large = "large" in case.tags
        digits = (400 if "saturated" in case.tags else 200) * (3 if case.average else 1)
        digits *= 2 if case.features is not None and "saturated" in case.tags else 1
        self.truth = Oracle(case, LongDouble() if self.is_large else Multiprecision(digits))
        # Long doubles keep a large model's visits, but not the differences of its huge values.
        self.visits_only = self.is_large and (case.average or 0.999 < case.gamma < 1)
        # A vanishing discount leaves a trace in the oracle, where the truth is 0.
        self.trace = float(self.truth.numbers.tiny) * 1e40 if case.average else 0
        self.relative = partial(relative_to, max(self.trace, 1e-280))
        self.direction = self.rng.normal(size=case.theta.shape)
        self.units = 1.0
        if case.features is not None:
            self.units = np.abs(case.features - case.features[:, :1]).max((0, 1))
            self.direction /= self.units
        self.critic = self.rng.normal(size=len(case.start))

    def run(self, quantity):
        if self.visits_only and quantity not in ("objective", "occupancy", "fisher"):
            return None
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            error = getattr(self, quantity)()
        ours = [x for x in caught if x.category is pg.AccuracyWarning]
        return None if error is None else Result(error, bool(ours))

    def evaluate(self):
        return self.problem.evaluate(self.case.theta)

    def objective(self):
        theta = self.case.theta
        found = (
            self.problem.objective(theta),
            self.problem.objective(np.stack([0 * theta, theta]))[1],
        )
        return self.relative(np.array([*found, self.evaluate().objective]), self.truth.objective)

    def gradient_error_of(self, found):
        truth, terms = self.truth, self.truth.gradient_terms
        gradient = truth.pull_back(truth.by_logit(terms))
        return self.relative(found / self.units, gradient / self.units, abs(terms).max())

    def gradient(self):
        theta, exact = self.case.theta, self.evaluate()
        truth = self.truth.pull_back(self.truth.by_logit(self.truth.gradient_terms)).astype(float)
        if (
            not self.is_large
            and np.abs(exact.gradient - truth).max() > exact.gradient_error + self.trace
        ):
            return np.inf
        in_lanes = self.problem.value_and_grad(np.stack([0 * theta, theta]))[1][1]
        return max(map(self.gradient_error_of, (exact.gradient, in_lanes)))

    def occupancy(self):
        """Entry by entry."""
        found, truth = self.evaluate().occupancy, self.truth.on_all_states(self.truth.d.sum(0))
        floor = 1e-40 if self.case.average else 1e-280  # a vanishing discount leaves a trace
        return np.inf if found.min() < 0 else np.max(np.abs(found - truth) / (truth + floor))

    def in_time(self, table):
        table = self.truth.on_all_states(table, 1)
        return table if self.case.horizon else table[0]

    def v(self):
        """Entry by entry too, where no reward is negative."""
        found, truth = self.evaluate().v, self.in_time(self.truth.differential)
        if self.case.R.min() >= 0 and not self.case.average:
            return np.max(np.abs(found - truth) / (truth + 1e-280))
        return self.relative(found, truth)

    def advantage(self):
        truth = self.in_time(self.truth.advantage)
        return self.relative(self.evaluate().advantage, truth, self.case.entropy)

    def optimal(self):
        try:
            found = pg.optimal(self.problem.mdp, self.case.criterion)
        except pg.ModelError as error:
            assert "unbounded" in str(error)
            return None
        actions = found.actions[..., self.case.live]
        best = self.truth.best_objective(actions)
        if self.case.horizon:
            return self.relative(found.objective, best)
        own = Oracle(self.case, self.truth.numbers, actions=actions).objective
        return self.relative(np.array([found.objective, float(own)]), best)

    def hessian(self):
        found = pg.hessian(self.evaluate()) @ self.direction.ravel()
        truth, terms = self.truth.hessian_product(self.direction)
        return self.relative(found.reshape(truth.shape) / self.units, truth / self.units, terms)

    def fisher(self):
        found, truth = pg.fisher(self.evaluate()), self.truth.fisher_product(self.direction)
        found = (found @ self.direction.ravel()).reshape(truth.shape)
        return self.relative(found / self.units, truth / self.units)

    def fitted(self, call):
        try:
            found = call(self.evaluate())
        except pg.ModelError as error:
            assert "one recurrent class" in str(error)
            return None, None
        truth, occurs = self.truth.natural_gradient(), True
        if self.case.average and truth is not None:  # transient states leave a trace
            occurs = (self.truth.mass.sum(1) > self.truth.numbers.tiny * 1e60)[:, None]
            if not occurs.all() and self.case.features is not None:
                return None, None
        return found, truth if truth is None or self.case.features is not None else truth * occurs

    def natural_gradient(self):
        found, truth = self.fitted(pg.natural_gradient)
        if truth is None:
            return None
        return max(
            self.relative(found, truth), self.relative(found * self.units, truth * self.units)
        )

    def compatible_critic(self):
        found, weights = self.fitted(pg.compatible_critic)
        if weights is None:
            return None
        features = self.case.features
        logits = weights if features is None else self.truth.centred_features @ weights
        advantage = about_likeliest(self.truth.pi, logits) * self.case.mask
        errors = self.relative(found.weights, weights), self.relative(found.advantage, advantage)
        return max(*errors, self.gradient_error_of(found.gradient))

    def moments(self, estimator):
        try:
            return pg.moments(self.problem, self.case.theta, estimator)
        except pg.ModelError as error:
            assert "recurrent classes" in str(error) or "infinite variance" in str(error)
            return None

    def mean(self):
        if (found := self.moments(ActorCritic(self.critic, 0.7))) is None:
            return None
        terms = self.truth.gae_terms(self.critic, 0.7)
        truth = self.truth.pull_back(self.truth.by_logit(terms))
        return self.relative(found.mean / self.units, truth / self.units, abs(terms).max())

    def variance(self):
        """Of one of several estimators, at its largest entry and at two others."""
        if self.case.average or self.problem.mdp.n_states > 1500:
            return None
        zero = 0 * self.critic
        choices = [
            (RewardToGo(), {"critic": zero}),
            (RewardToGo("value"), {}),
            (ActorCritic("exact"), {"lam": 0}),
            (ActorCritic(self.critic, 0.7), {"critic": self.critic, "lam": 0.7}),
            (TotalReturn(), {"critic": zero, "total": True}),
            (TotalReturn("value"), {"total": True}),
        ]
        can_end = self.case.horizon or (self.case.gamma == 1 and self.case.terminal)
        estimator, options = choices[
            int(abs(self.case.theta.flat[0]) * 1e6) % (6 if can_end else 4)
        ]
        variance = self.moments(estimator).variance.ravel()
        entries = np.append(variance.argmax(), self.rng.integers(len(variance), size=2))
        return self.relative(variance[entries], self.truth.variance(entries, **options))

    def optimal_baseline(self):
        if self.case.average or (self.is_large and self.case.features is None):
            return None
        found = pg.optimal_baseline(self.problem, self.case.theta, RewardToGo())[self.case.live]
        truth, scores = self.truth.optimal_baseline()
        matters = (scores > 1e-280).astype(bool)
        return self.relative(found[matters], truth[matters]) if matters.any() else None
