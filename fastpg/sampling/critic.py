"""The critic of Theorem 2, fitted exactly or to sampled returns."""

import numpy as np

from fastpg.arrays import FloatArray, sums_by
from fastpg.errors import ModelError
from fastpg.exact.curvature import (
    CompatibleCritic,
    as_evaluation,
    critic_with,
    fit_scores,
    natural_gradient,
)
from fastpg.exact.evaluation import Evaluation
from fastpg.moments.rule import Rule
from fastpg.sampling.recorded import cell_weights, check_within
from fastpg.sampling.trajectories import Trajectories, as_trajectories


def compatible_critic(
    evaluation: Evaluation, trajectories: Trajectories | None = None
) -> CompatibleCritic:
    """Fit f = weights·ψ to Q by least squares under d·π, or to the returns of these episodes.

    The exact fit gives the exact gradient, and its weights are the natural gradient.
    """
    evaluation = as_evaluation(evaluation, one_class="compatible_critic")
    if trajectories is None:
        return critic_with(evaluation, natural_gradient(evaluation))
    episodes, compiled = as_trajectories(trajectories), evaluation.problem._solvers.compiled
    table, gamma = compiled.table, compiled.gamma
    check_within(table, episodes)
    cells, size = episodes.observations * table.actions + episodes.actions, table.mask.size
    mass = sums_by(cells, episodes._discounts(gamma), size).reshape(table.mask.shape)
    if compiled.class_count:
        sums = sums_by(cells, _differential_returns(evaluation, episodes), size)
    else:
        sums = cell_weights(Rule(gamma, gamma, gamma), table.actions, size, episodes, cells)
    returns = np.divide(sums.reshape(mass.shape), mass, out=np.zeros(mass.shape), where=mass > 0)
    # ψ has mean 0 under π, so each observation's own mean is fitted apart.
    tried = evaluation.probabilities * (mass > 0)
    mean = np.sum(tried * returns, 1) / np.maximum(tried.sum(1), 1e-300)
    weights, _ = fit_scores(evaluation, mass, (returns - mean[:, None]) * (mass > 0), mass > 0)
    return critic_with(evaluation, weights)


def _differential_returns(evaluation: Evaluation, runs: Trajectories) -> FloatArray:
    """Σ (r − J) until the commonest state is next reached; a run's end adds the exact value."""
    v, last = evaluation.v, runs._final_states
    if not runs._continuing or runs._n_states != len(v):
        raise ModelError(
            "Under AverageReward, trajectories must come from `sample` on this problem."
        )
    home, ends = np.argmax(evaluation.occupancy), np.cumsum(runs.lengths) - 1
    rewards = runs.rewards - evaluation.objective
    rewards[ends] += v[last] - v[home]
    closes = np.append(runs.states[1:] == home, True)
    closes[ends] = True
    totals = np.cumsum(rewards)
    return totals[closes][np.cumsum(closes) - closes] - totals + rewards
