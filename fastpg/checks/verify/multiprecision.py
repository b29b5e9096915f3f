"""Central differences in mpmath, which settle what float64 cannot."""

import math
from typing import Any

import numpy as np

from fastpg.arrays import FloatArray
from fastpg.checks.verify.differences import Slopes
from fastpg.exact.problem import Problem
from fastpg.model.sparse import Sparse

BUDGET = 4e6  # multiply-adds: some seconds


def affordable_directions(problem: Problem) -> int:
    compiled = problem._solvers.compiled
    n, outcomes = compiled.model.n, len(compiled.model.outcomes.value)
    solve = compiled.horizon * min(outcomes, n * n) if compiled.horizon else n**3 / 3
    return int(BUDGET / (2 * (solve + 2 * outcomes + 3 * compiled.table.cost)))


def precise_differences(
    problem: Problem, theta: FloatArray, directions: FloatArray, size: float, scale: float
) -> Slopes:
    """Derivatives good to 1e-14 of `size`, where the terms of J are as large as `scale`."""
    import mpmath

    hidden = max(0, math.ceil(math.log10(max(scale, size)) - math.log10(size)))
    context = mpmath.mp.clone()  # a private precision, since the global one is shared by threads
    context.dps = (
        45 + 3 * hidden // 2 + int(math.log10(1 + np.abs(theta).max() * problem._table.row_norm))
    )
    step = context.mpf(10) ** -(15 + hidden // 2)
    values = []
    for direction in directions:
        up, down = (
            _objective(
                context,
                problem,
                [
                    x + h * u
                    for x, u in zip(theta.ravel().tolist(), direction.tolist(), strict=True)
                ],
            )
            for h in (step, -step)
        )
        values.append(float((up - down) / (2 * step)))
    return Slopes(directions, np.array(values), 1e-14 * (size + np.abs(values)))


def _rows(matrix: Any) -> list[list[tuple[int, float]]]:
    sparse = matrix if isinstance(matrix, Sparse) else Sparse.of("features", matrix)
    entries = list(zip(sparse.column.tolist(), sparse.value.tolist(), strict=True))
    return [entries[a:b] for a, b in zip(sparse.start[:-1], sparse.start[1:], strict=True)]


def _objective(mp: Any, problem: Problem, theta: list[Any]) -> Any:
    compiled = problem._solvers.compiled
    model, table, n, A = compiled.model, compiled.table, compiled.model.n, compiled.model.actions
    logits = theta
    if table.features is not None:
        logits = [mp.fdot((x, theta[k]) for k, x in row) for row in _rows(table.features)]
    pi, bonus = [], []
    for o, mask in enumerate(table.mask):
        weights = [mp.exp(logits[o * A + a]) if mask[a] else 0 for a in range(A)]
        total = mp.fsum(weights)
        pi.append([w / total for w in weights])
        bonus.append(
            -compiled.entropy * mp.fsum(p * mp.log(p) for p in pi[o] if p and compiled.entropy)
        )

    # Average reward is the limit of a vanishing discount, and mpmath's exponents have no floor.
    leak = mp.ldexp(1, -(2**40)) if compiled.class_count else 1 - mp.mpf(compiled.gamma)
    outcomes, paid = _rows(model.outcomes), iter(model.outcome_rewards.tolist())
    flows: list[dict[int, Any]] = []
    rewards = []
    for s, observation_matrix in enumerate(_rows(model.observation_matrix)):
        seen = mp.fsum(p for _, p in observation_matrix)
        row: dict[int, Any] = {}
        reward = mp.fdot((p, bonus[o]) for o, p in observation_matrix) / seen
        for a, pair in enumerate(outcomes[s * A : (s + 1) * A]):
            if pair:
                share = (
                    mp.fdot((p, pi[o][a]) for o, p in observation_matrix)
                    / seen
                    / mp.fsum(p for _, p in pair)
                )
                reward += share * mp.fdot((p, next(paid)) for _, p in pair)
                share *= compiled.gamma
                for j, p in pair:
                    row[j] = row.get(j, 0) + share * p
        flows.append(row)
        rewards.append(reward)

    v = [mp.zero] * (n + 1)
    if compiled.horizon:
        for _ in range(compiled.horizon):
            v[:n] = [
                r + mp.fdot((w, v[j]) for j, w in row.items())
                for r, row in zip(rewards, flows, strict=True)
            ]
    else:
        _eliminate(mp, flows, rewards, leak)
        for k in range(n):
            v[k] = rewards[k] + mp.fdot((w, v[j]) for j, w in flows[k].items())
    return mp.fdot(zip(model.start.tolist(), v[:n], strict=True)) * (
        leak if compiled.class_count else 1
    )


def _eliminate(mp: Any, flows: list[dict[int, Any]], rewards: list[Any], leak: Any) -> None:
    """Leave each state leading only to earlier ones, without a subtraction."""
    n = len(flows)
    for row in flows:
        row[n] = row.get(n, 0) + leak
    for k in reversed(range(n)):
        flows[k].pop(k, None)
        pivot = mp.fsum(flows[k].values())
        flows[k], rewards[k] = {j: w / pivot for j, w in flows[k].items()}, rewards[k] / pivot
        for i, row in enumerate(flows[:k]):
            if inflow := row.pop(k, 0):
                rewards[i] += inflow * rewards[k]
                for j, w in flows[k].items():
                    row[j] = row.get(j, 0) + inflow * w
