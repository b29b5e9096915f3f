"""`optimal` against every deterministic policy, and on models that hide their optimum."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse as sp
from reference import assert_close, precise, random_case

import fastpg as pg


def worth(case, actions):
    """J of a deterministic policy."""
    chosen = np.arange(len(actions)), list(actions)
    only = replace(case, P=case.P[chosen][:, None], R=case.R[chosen][:, None], available=None)
    return precise(replace(only, theta=np.zeros((len(actions), 1))), 25)[0]


@pytest.mark.parametrize(
    "criterion", ["discounted", "episodic", "average", "classes", "nearly undiscounted"]
)
@pytest.mark.parametrize("seed", range(4))
def test_optimal_is_the_best_deterministic_policy(criterion, seed):
    successors = None if criterion == "episodic" else 1 + seed % 2
    case = random_case(
        criterion.removeprefix("nearly un"), "masked", seed, S=5, successors=successors
    )
    case = replace(case, gamma=1 - 1e-13) if criterion.startswith("nearly") else case
    best = max(
        worth(case, actions) for actions in itertools.product(*map(np.flatnonzero, case.available))
    )
    found = pg.optimal(case.problem().mdp, case.criterion)
    assert found.objective == pytest.approx(best, rel=1e-11)
    assert worth(case, found.actions) == pytest.approx(best, rel=1e-11)


def test_optimal_over_a_horizon():
    case = random_case("horizon", "noisy", seed=1)
    v = np.zeros(4)
    for _ in range(3):
        q = (case.P * (case.R + 0.9 * v)).sum(2)
        v = q.max(1) * [1, 1, 1, 0]
    found = pg.optimal(case.problem().mdp, case.criterion)
    assert_close(found.v[0], v)
    assert found.actions[0, :3].tolist() == q.argmax(1)[:3].tolist()
    assert found.objective == pytest.approx(case.start @ v)


def test_optimal_at_gamma_one_with_loops():
    def stay_or_leave(pay):
        return pg.MDP(np.eye(2)[[[0, 1], [1, 1]]], [[pay, 1], [0, 0]], 0, terminal=[1])

    assert pg.optimal(stay_or_leave(0), pg.Discounted(1)).actions[0] == 1
    with pytest.raises(pg.ModelError, match="unbounded"):
        pg.optimal(stay_or_leave(0.1), pg.Discounted(1))


def test_a_paying_loop_that_cannot_be_reached_spoils_nothing():
    mdp = pg.MDP(np.eye(3)[[[2, 2], [1, 2], [2, 2]]], [[1, 0], [1, 0], [0, 0]], 0, terminal=[2])
    np.testing.assert_array_equal(pg.optimal(mdp, pg.Discounted(1)).v, [1, np.nan, 0])


@pytest.mark.parametrize("criterion", ["discounted", "episodic", "average", "classes"])
@pytest.mark.parametrize("penalty", [1e9, 1e15, 1e30])
def test_a_huge_penalty_acts_as_a_mask(criterion, penalty):
    for seed in range(10):
        case = random_case(criterion, "masked", seed, S=6)
        fined = pg.MDP(
            case.P,
            np.where(case.available[..., None], case.R, -penalty),
            case.start,
            terminal=case.terminal,
        )
        expected = pg.optimal(case.problem().mdp, case.criterion).objective
        found = pg.optimal(fined, case.criterion).objective
        # A fine that is paid once, on the way into a better class, costs the long run nothing.
        assert found == pytest.approx(expected, rel=1e-11) or (
            criterion == "classes" and found > expected
        )


def test_optimal_where_the_uniform_policy_takes_longer_than_float64_counts():
    assert pg.optimal(pg.examples.agarwal_chain(700).mdp, pg.AverageReward()).objective == 1
    n = 1100
    moves = np.stack([np.minimum(np.arange(n) + 1, n - 1), np.zeros(n, int)], 1)
    lock = pg.MDP(np.eye(n)[moves], -np.ones((n, 2)), 0, terminal=[n - 1])
    assert pg.optimal(lock, pg.Discounted(1)).objective == pytest.approx(1 - n)


@pytest.mark.parametrize("criterion", [pg.Discounted(0.99), pg.AverageReward()], ids=str)
@pytest.mark.parametrize(
    "model",
    [
        lambda: pg.examples.garnet(700),
        lambda: pg.examples.slippery_grid(20),
        lambda: pg.examples.queue(300),
    ],
)
def test_optimal_satisfies_bellman_on_larger_models(model, criterion):
    mdp = model().mdp
    found = pg.optimal(mdp, criterion)
    q = mdp.rewards + getattr(criterion, "gamma", 1) * (mdp.transitions @ found.v).reshape(
        mdp.rewards.shape
    )
    assert_close(q.max(1) - found.objective * (criterion == pg.AverageReward()), found.v)


@pytest.mark.parametrize("penalty", [1e12, 1e30])
@pytest.mark.parametrize("S", [40, 1000])
def test_a_pit_that_can_be_avoided_changes_nothing(S, penalty):
    garnet, criterion = pg.examples.garnet(S, 3, 4).mdp, pg.Discounted(0.99)
    P, R = np.zeros((S + 1, 4, S + 1)), np.zeros((S + 1, 4))
    P[:S, :3, :S], R[:S, :3] = garnet.transitions.toarray().reshape(S, 3, S), garnet.rewards
    P[:, 3, S] = P[S, :, S] = 1
    R[S] = -penalty
    assert_close(pg.optimal(pg.MDP(P, R, 0), criterion).v[:S], pg.optimal(garnet, criterion).v)


@pytest.mark.parametrize(("rungs", "chance"), [(13, 0.1), (45, 0.1), (150, 0.5)])
@pytest.mark.parametrize("consolation", [0.5, 0.3])
def test_a_gain_that_is_tiny_in_one_step_but_repeats(rungs, chance, consolation):
    top, out = rungs, rungs + 1
    P, R = np.zeros((2, rungs + 2, 2, rungs + 2))
    for s in range(rungs):
        P[s, 0, s + 1], P[s, 0, 0], P[s, 1, out] = chance, 1 - chance, 1
    P[top, :, top] = P[out, :, out] = 1
    R[:, :, top], R[:, :, out] = 1, consolation
    episodic, average = pg.MDP(P, R, 0, terminal=[top, out]), pg.MDP(P, R, 0)
    for found in (pg.optimal(episodic, pg.Discounted(1)), pg.optimal(average, pg.AverageReward())):
        assert found.objective == pytest.approx(1, rel=1e-10)
        assert not found.actions[:rungs].any()


def test_at_gamma_one_it_goes_round_states_that_cannot_end():
    rows = [("s", "safe", 1, "goal", -3), ("s", "risky", 0.9, "goal", -1)]
    rows += [("s", "risky", 0.1, "edge", -1), ("edge", "safe", 0.5, "goal", 0)]
    rows += [("edge", "safe", 0.5, "trap", 0), ("trap", "safe", 1, "trap", 0)]
    rows += [("far", "risky", 1, "edge", 0), ("far", "safe", 1, "s", -1)]

    def best(start):
        mdp = pg.MDP.from_outcomes(*zip(*rows, strict=True), start=start, terminal=["goal"])
        return pg.optimal(mdp, pg.Discounted(1))

    np.testing.assert_array_equal(best("s").v, [np.nan, -4, 0, -3, np.nan])
    assert best("far").objective == -4
    with pytest.raises(pg.ModelError, match="from state 'edge' no policy"):
        best("edge")


def test_a_deterministic_random_graph_near_gamma_one():
    mdp = pg.examples.garnet(20_000, 3, 1).mdp
    found = pg.optimal(mdp, pg.Discounted(0.9999))
    q = mdp.rewards + 0.9999 * (mdp.transitions @ found.v).reshape(-1, 3)
    assert_close(q.max(1), found.v, 1e-14)


def test_a_huge_potential_does_not_hide_the_best_action_over_a_horizon():
    # Going out and back pays 2⁶⁰ − 2⁶⁰, and on the way the better action pays 1 more.
    moves = np.array([[1, 2], [3, 3], [3, 3], [4, 4], [4, 4]])
    rewards = [[0, 0], [1, 1], [2, 2], [2.0**60] * 2, [-(2.0**60)] * 2]
    P = sp.csr_array(np.eye(5)[moves].reshape(10, 5))
    assert pg.optimal(pg.MDP(P, rewards, 0), pg.FiniteHorizon(3)).actions[0, 0] == 1
    assert pg.optimal(pg.MDP(P, rewards, 0), pg.FiniteHorizon(4)).objective == 2


@pytest.mark.parametrize("criterion", [pg.Discounted(1 - 1e-9), pg.AverageReward()], ids=str)
def test_the_ties_of_a_large_symmetric_model_are_no_fault(criterion):
    v = pg.optimal(pg.examples.slippery_grid(100).mdp, criterion).v.reshape(100, 100)
    assert_close(v, v.T)


def test_a_horizon_where_rounding_puts_the_worse_action_ahead():
    # Near 1e17 floats are 16 apart, so 9 + (1e17 − 7) rounds up, and 0 + (1e17 + 7) rounds down.
    moves, rewards = [[1, 2], [3, 3], [3, 3], [3, 3]], [[0, 9], [7, 7], [-7, -7], [1e17, 1e17]]
    assert pg.optimal(pg.MDP(np.eye(4)[moves], rewards, 0), pg.FiniteHorizon(3)).actions[0, 0] == 0
