"""Seeded generators of problems that defeat the textbook recipe in float64."""

import numpy as np
import scipy.sparse as sp
from reference import Case

import fastpg as pg


def hard_case(seed):
    """A mixture of troubles, which `tags` lists."""
    rng = np.random.default_rng(seed)
    S, A = rng.integers(3, 11), rng.integers(2, 5)
    kind = rng.choice(["discounted", "episodic", "horizon", "average"], p=[0.35, 0.25, 0.15, 0.25])
    tags = [str(kind)]

    def sometimes(tag, chance):
        if drawn := rng.random() < chance:
            tags.append(tag)
        return drawn

    P = rng.dirichlet(np.ones(S), (S, A))
    if sometimes("sparse", 0.4):
        P *= rng.random(P.shape) < 0.3
        P[:, 0] += 0.3 * np.roll(np.eye(S), 1, 1)
        P += np.eye(S)[:, None] * (P.sum(2, keepdims=True) == 0)
    block = np.sort(rng.integers(rng.integers(2, 4), size=S))
    if sometimes("weak coupling", 0.3):
        P *= np.where(block[:, None, None] == block, 1, 10 ** -rng.uniform(4, 14))
    if kind != "episodic" and sometimes("closed classes", 0.2):
        P *= (block[:, None, None] == block) | (block[:, None, None] == 0)
        P += np.eye(S)[:, None] * (P.sum(2, keepdims=True) == 0)
    terminal = (S - 1,) if kind == "episodic" or (kind != "average" and rng.random() < 0.3) else ()
    if terminal and sometimes("rare exit", 0.4):
        P[:, :, -1] *= 10 ** -rng.uniform(4, 14)

    gamma = 1.0
    if kind == "discounted":
        gamma = (
            1 - 10 ** -rng.uniform(4, 14) if sometimes("γ near 1", 0.6) else rng.uniform(0.5, 0.99)
        )
    elif kind == "horizon":
        gamma = rng.choice([1.0, 0.95])
    R = rng.normal(size=(S, A, S) if rng.random() < 0.3 else (S, A))
    if sometimes("reward offset", 0.3):
        R += rng.choice([-1, 1]) * 10 ** rng.uniform(3, 10)

    sight = available = features = None
    if sometimes("observations", 0.2):
        O = rng.integers(2, 4)
        sight = rng.dirichlet(np.ones(O), S) if rng.random() < 0.5 else np.eye(O)[np.arange(S) % O]
    elif sometimes("unavailable actions", 0.2):
        available = (rng.random((S, A)) < 0.7) | (np.arange(A) == 0)
    shape = (S if sight is None else sight.shape[1], A)
    if sometimes("features", 0.3):
        features, shape = rng.normal(size=(*shape, 4)), 4
        if sometimes("feature offset", 0.5):
            features += 10 ** rng.uniform(3, 12)
    theta = rng.normal(size=shape)
    if sometimes("saturated", 0.4):
        theta *= 10 ** rng.uniform(1, 1.8) / (1 if features is None else 2)
    start = rng.dirichlet(np.ones(S)) if rng.random() < 0.5 else np.eye(S)[0]
    horizon = int(rng.integers(2, 40)) * (kind == "horizon")
    entropy = 0.1 * sometimes("entropy", 0.1)
    if sometimes("huge penalty", 0.15):
        R[rng.integers(S), rng.integers(A)] = -(10 ** rng.uniform(9, 20))
    if features is not None and sometimes("feature units", 0.4):
        units = 10 ** rng.uniform(-8, 8, 4)
        features, theta = features * units, theta / units
    return Case(
        P / P.sum(2, keepdims=True),
        R,
        start,
        theta,
        gamma,
        horizon,
        kind == "average",
        terminal,
        available,
        sight,
        features,
        entropy,
        tuple(tags),
    )


def large_case(seed, most_states=5000):
    """300 states or more, from one start, with rare rewards, huge penalties or saturation."""
    rng = np.random.default_rng(seed)
    kind = rng.choice(["discounted", "horizon", "γ near 1", "average"], p=[0.65, 0.15, 0.1, 0.1])
    if kind in ("γ near 1", "average"):  # their reference is a dense elimination
        most_states = 450
    S, tags = int(300 * (most_states / 300) ** rng.random()), ["large", str(kind)]

    def sometimes(tag, chance):
        if drawn := rng.random() < chance:
            tags.append(tag)
        return drawn

    family = rng.choice(["garnet", "grid", "queue"], p=[0.6, 0.25, 0.15])
    if family == "garnet":
        mdp = pg.examples.garnet(S, 3, rng.integers(1, 5), rng=rng).mdp
    else:
        mdp = (
            pg.examples.slippery_grid(round(S**0.5)).mdp
            if family == "grid"
            else pg.examples.queue(S).mdp
        )
    (S, A), P = mdp.rewards.shape, mdp.transitions.tolil()
    R, terminal, sight, features = rng.normal(size=(S, A)), (), None, None
    if sometimes("rare reward", 0.5):
        R = np.zeros((S, A))
        R[rng.integers(1, 100 if family == "queue" else S)] = 1
    if sometimes("huge penalty", 0.3):  # a pit, and one action that leads there
        pit, edge = S - 1, rng.integers(S - 1) * A
        for row in [edge, *range(pit * A, S * A)]:
            P.rows[row], P.data[row] = [pit], [1.0]
        R[pit] = -(10 ** rng.uniform(9, 15))
    if kind != "average" and sometimes("terminal states", 0.2):
        terminal = tuple(rng.integers(1, S - 1, 3))
    shape = (S, A)
    if sometimes("observations", 0.25):
        sight = sp.csr_array((np.ones(S), (np.arange(S), np.arange(S) // 2)))
        shape = (sight.shape[1], A)
    if sometimes("features", 0.25):
        features, shape = rng.normal(size=(*shape, 4)), 4
    theta = rng.normal(size=shape)
    if sometimes("saturated", 0.5):
        theta *= rng.uniform(5, 30) / (1 if features is None else 2) / (1 + 4 * (kind == "average"))
    gamma = {
        "discounted": rng.choice([0.1, 0.5, 0.9, 0.95]),
        "γ near 1": 1 - 10 ** -rng.uniform(4, 12),
    }.get(kind, 1.0)
    horizon = int(rng.integers(5, 30)) * (kind == "horizon")
    return Case(
        P.tocsr(), R, np.eye(1, S)[0], theta, gamma, horizon, kind == "average", terminal, None,
        sight, features, tags=tuple(tags),
    )  # fmt: skip
