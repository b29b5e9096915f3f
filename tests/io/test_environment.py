"""`to_gymnasium`."""

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import fastpg as pg

ROWS = [
    (0, 0, 0.25, 1, 4),
    (0, 0, 0.75, 0, -1),
    (0, 1, 1, 2, 0.5),
    (1, 0, 1, 0, 2),
    (1, 1, 1, 1, 1),
]
MDP = pg.MDP.from_outcomes(*zip(*ROWS, strict=True), start={0: 0.7, 1: 0.3}, terminal=[2])


@pytest.mark.parametrize("criterion", [pg.Discounted(0.9), pg.FiniteHorizon(3)])
def test_it_passes_gymnasiums_check(criterion):
    check_env(pg.to_gymnasium(pg.Problem(MDP, criterion)))


def test_its_returns_have_the_exact_mean_and_stop_at_the_horizon():
    problem, rng = pg.Problem(MDP, pg.FiniteHorizon(3)), np.random.default_rng(0)
    env, returns = pg.to_gymnasium(problem), np.zeros(4000)
    env.reset(seed=0)
    for e in range(len(returns)):
        env.reset()
        for t in range(3):
            seen, reward, terminated, truncated, _ = env.step(rng.integers(2))
            returns[e] += reward
            assert (terminated, truncated) == (seen == 2, t == 2 and seen != 2)
            if terminated:
                break
    error = returns.std() / np.sqrt(len(returns))
    assert returns.mean() == pytest.approx(problem.objective(np.zeros((3, 2))), abs=4 * error)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(0)
