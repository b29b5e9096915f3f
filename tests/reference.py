"""The truth by other means: textbook formulas in mpmath, and enumeration."""

import itertools
from dataclasses import dataclass, field, replace

import numpy as np
import scipy.sparse as sp
from oracle import Multiprecision, Oracle

import fastpg as pg


@dataclass(frozen=True)
class Case:
    """A problem as plain arrays, and a theta."""

    P: np.ndarray  # (S, A, S), or sparse (S·A, S)
    R: np.ndarray  # (S, A) or (S, A, S)
    start: np.ndarray
    theta: np.ndarray
    gamma: float = 1.0
    horizon: int = 0
    average: bool = False
    terminal: tuple = ()
    available: np.ndarray | None = None
    sight: np.ndarray | None = None  # (S, O)
    features: np.ndarray | None = None
    entropy: float = 0.0
    tags: tuple = field(default=(), compare=False)

    @property
    def criterion(self):
        if self.average:
            return pg.AverageReward()
        return (
            pg.FiniteHorizon(self.horizon, self.gamma)
            if self.horizon
            else pg.Discounted(self.gamma)
        )

    def problem(self):
        mdp = pg.MDP(
            self.P,
            self.R,
            self.start,
            terminal=self.terminal,
            available=self.available,
            observations=self.sight,
        )
        policy = pg.TabularSoftmax() if self.features is None else pg.LinearSoftmax(self.features)
        return pg.Problem(mdp, self.criterion, policy, entropy=self.entropy)

    @property
    def live(self):
        return [s for s in range(len(self.start)) if s not in self.terminal]

    @property
    def seen(self):
        if self.sight is not None:
            return self.sight
        return sp.eye_array(len(self.start)) if sp.issparse(self.P) else np.eye(len(self.P))

    @property
    def mask(self):
        mask = np.ones((self.seen.shape[1], self.R.shape[1]), bool)
        if self.available is not None:
            for s in self.live:
                mask[self.seen[s] > 0] = self.available[s]
        return mask

    @property
    def paid(self):
        return np.broadcast_to(self.R if self.R.ndim == 3 else self.R[:, :, None], self.P.shape)

    def policy(self):
        """π(a|o), and the scores (O, A, K)."""
        O, A = self.mask.shape
        features = np.eye(O * A).reshape(O, A, -1) if self.features is None else self.features
        weights = np.exp(features @ self.theta.ravel()) * self.mask
        pi = weights / weights.sum(1, keepdims=True)
        return pi, features - np.einsum("oa,oak->ok", pi, features)[:, None]


CRITERIA = ["discounted", "episodic", "horizon", "average", "classes"]
POLICIES = ["tabular", "linear", "aliased", "noisy", "masked"]


def random_case(criterion, policy="tabular", seed=0, S=4, A=3, entropy=0.0, successors=None):
    """An ordinary problem, with random rewards on its outcomes."""
    rng = np.random.default_rng(seed)
    P = rng.dirichlet(np.ones(S), (S, A))
    if successors:
        P *= rng.permuted(np.broadcast_to(np.arange(S) < successors, P.shape), axis=2)
        P[np.arange(S), 0, (np.arange(S) + 1) % S] += 0.2
    if criterion == "classes":  # the last three states make two closed classes
        P[-1], P[-3:-1] = np.eye(S)[-1], 0
        P[-3:-1, :, -3:-1] = rng.dirichlet([1, 1], (2, A))
        P[:-3, :, -2:] += 0.05
    case = Case(
        P / P.sum(2, keepdims=True),
        rng.normal(size=(S, A, S)),
        rng.dirichlet(np.ones(S)),
        np.zeros(0),
        entropy=entropy,
    )
    case = replace(
        case,
        **{
            "discounted": {"gamma": 0.8},
            "episodic": {"terminal": (S - 1,)},
            "horizon": {"gamma": 0.9, "horizon": 3, "terminal": (S - 1,) * (seed % 2)},
            "average": {"average": True},
            "classes": {"average": True},
        }[criterion],
    )
    available = rng.random((S, A)) < 0.6
    available[:, 0] = True
    case = replace(
        case,
        **{
            "tabular": {},
            "linear": {"features": rng.normal(size=(S, A, 3))},
            "aliased": {"sight": np.eye(2)[np.arange(S) % 2]},
            "noisy": {"sight": rng.dirichlet(np.ones(2), S)},
            "masked": {"available": available},
        }[policy],
    )
    return replace(case, theta=0.7 * rng.normal(size=3 if policy == "linear" else case.mask.shape))


def episodes(case, steps=None):
    """Every episode, as (probability, [(s, o, a, reward, next state), ...])."""
    pi, _ = case.policy()

    def onward(chance, s, past):
        if s in case.terminal or len(past) == (steps or case.horizon or -1):
            yield chance, past
            return
        for o, a, to in itertools.product(*map(range, (*pi.shape, len(case.P)))):
            if p := case.seen[s, o] * pi[o, a] * case.P[s, a, to]:
                reward = case.paid[s, a, to] - case.entropy * np.log(pi[o, a])
                yield from onward(chance * p, to, [*past, (s, o, a, reward, to)])

    for s, chance in enumerate(case.start):
        yield from onward(chance, s, [])


def precise(case, digits=120):
    """J and ∇J in mpmath."""
    oracle = Oracle(case, Multiprecision(3 * digits if case.average else digits))
    gradient = oracle.pull_back(oracle.by_logit(oracle.gradient_terms))
    return float(oracle.objective), gradient.astype(float)


def assert_close(found, expected, tolerance=1e-10, floor=0.0):
    """Relative to the largest entry."""
    assert np.shape(found) == np.shape(expected)
    error, size = np.abs(np.subtract(found, expected)).max(), np.abs(expected).max()
    assert error <= tolerance * size + floor, f"off by {error:.2e}, with size {size:.2e}"
