"""Exact moments against enumeration."""

from dataclasses import replace

import numpy as np
import pytest
import scipy.sparse
from reference import POLICIES, assert_close, episodes, random_case

import fastpg as pg
from fastpg.estimators import GPOMDP, ActionValue, ActorCritic, RewardToGo, TotalReturn

CRITIC = np.array([0.5, -1.0, 2.0])
TABLE = np.outer(CRITIC, [1, -2])
ESTIMATORS = [
    TotalReturn(),
    TotalReturn(CRITIC),
    RewardToGo(),
    RewardToGo(CRITIC),
    RewardToGo(CRITIC, False),
    ActorCritic(CRITIC),
    ActorCritic(CRITIC, 0.7),
    ActorCritic(CRITIC, 1, False),
    ActionValue(TABLE),
]


def by_definition(estimator, case, psi, steps):
    gamma, T = case.gamma, len(steps)
    s, o, a, r, _ = map(np.array, zip(*steps, strict=True))
    ahead = np.triu(np.ones((T, T))), np.abs(np.arange(T) - np.arange(T)[:, None])
    discounts = (gamma if getattr(estimator, "discount_scores", True) else 1) ** np.arange(T)
    if isinstance(estimator, ActionValue):
        weights = discounts * TABLE[s, a]
    elif isinstance(estimator, ActorCritic):
        delta = r + gamma * np.append(CRITIC[s[1:]], 0) - CRITIC[s]
        weights = discounts * (ahead[0] * (gamma * estimator.lam) ** ahead[1] @ delta)
    else:
        weights = ahead[0] * gamma ** ahead[1] @ r - (
            0 if estimator.baseline is None else CRITIC[s]
        )
        weights = (
            np.full(T, weights[0]) if isinstance(estimator, TotalReturn) else discounts * weights
        )
    return weights @ psi[o, a]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("ends", [0, 1])
def test_against_every_episode(policy, ends):
    case = random_case("horizon", policy, seed=ends, S=3, A=2, entropy=0.2)
    problem, psi = case.problem(), case.policy()[1]
    paths = [(p, steps) for p, steps in episodes(case) if steps]
    chances = np.array([p for p, _ in paths])
    for estimator in ESTIMATORS:
        values = np.array([by_definition(estimator, case, psi, steps) for _, steps in paths])
        mean = chances @ values
        covariance = (values.T * chances) @ values - np.outer(mean, mean)
        found = pg.moments(problem, case.theta, estimator, episodes=4)
        assert_close(found.mean.ravel(), mean)
        assert_close(found.covariance(), covariance / 4)
        assert_close(found.variance.ravel(), covariance.diagonal() / 4)
        bias = mean - problem.value_and_grad(case.theta)[1].ravel()
        assert found.mse == pytest.approx(covariance.trace() / 4 + bias @ bias)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("gamma", [0.8, 1])
def test_solves_are_the_limit_of_a_long_horizon(policy, gamma):
    case = replace(random_case("episodic", policy, S=3, A=2, entropy=0.2), gamma=gamma)
    solved, swept = case.problem(), replace(case, horizon=150).problem()
    for estimator in [*ESTIMATORS, RewardToGo("optimal"), TotalReturn("optimal")]:
        found, expected = (
            pg.moments(problem, case.theta, estimator) for problem in (solved, swept)
        )
        assert_close(found.mean, expected.mean, 1e-9)
        assert_close(found.variance, expected.variance, 1e-9)
        assert_close(found.covariance().diagonal(), found.variance.ravel())


@pytest.mark.parametrize("horizon", [None, 12])
@pytest.mark.parametrize("successors", [3, None])
def test_the_tabular_route_is_the_general_one_on_a_larger_model(successors, horizon):
    case = random_case("episodic", S=150, successors=successors)
    case = replace(case, gamma=0.9, horizon=horizon)
    as_features = replace(case, features=np.eye(450).reshape(150, 3, 450)).problem()
    for estimator in (RewardToGo("optimal"), TotalReturn(), ActorCritic("exact", 0.5)):
        tabular = pg.moments(case.problem(), case.theta, estimator).variance
        assert_close(
            tabular.ravel(), pg.moments(as_features, case.theta.ravel(), estimator).variance
        )


@pytest.mark.parametrize("criterion", ["discounted", "episodic", "horizon"])
@pytest.mark.parametrize("policy", POLICIES)
def test_no_baseline_near_the_optimal_one_is_better(criterion, policy):
    case = random_case(criterion, policy, entropy=0.1)
    problem = case.problem()
    for discounted in [True, False][: 1 + (criterion != "discounted")]:
        best = pg.optimal_baseline(problem, case.theta, RewardToGo(discount_scores=discounted))
        for step in np.eye(4):
            up, down = (
                pg.moments(
                    problem, case.theta, RewardToGo(best + h * step, discounted)
                ).variance.sum()
                for h in (1, -1)
            )
            assert up == pytest.approx(down, rel=1e-10)  # a parabola is even about its minimum


@pytest.mark.parametrize("criterion", ["episodic", "horizon"])
@pytest.mark.parametrize("policy", POLICIES)
def test_no_number_near_the_optimal_one_is_better_for_the_total_return(criterion, policy):
    case = random_case(criterion, policy, entropy=0.1)
    best = pg.optimal_baseline(case.problem(), case.theta, TotalReturn())
    up, down = (
        pg.moments(case.problem(), case.theta, TotalReturn(best + h)).variance.sum()
        for h in (1, -1)
    )
    assert up == pytest.approx(down, rel=1e-10)


@pytest.mark.parametrize("criterion", ["discounted", "episodic"])
@pytest.mark.parametrize(("S", "successors", "horizon"), [(5, 1, 1), (9, 2, 300), (131, 3, 60)])
def test_optimal_baselines_by_round_trips_over_a_horizon(criterion, S, successors, horizon):
    case = replace(random_case(criterion, S=S, successors=successors), horizon=horizon)
    as_features = replace(case, features=np.eye(3 * S).reshape(S, 3, -1)).problem()
    for estimator in (RewardToGo(), TotalReturn()):
        assert_close(
            pg.optimal_baseline(case.problem(), case.theta, estimator),
            pg.optimal_baseline(as_features, case.theta.ravel(), estimator),
        )


def test_an_optimal_baseline_that_would_take_hours_is_refused():
    S = 230_000
    ring = scipy.sparse.csr_array((np.ones(S), (np.arange(S), (np.arange(S) + 1) % S)))
    problem = pg.Problem(pg.MDP(ring, np.ones((S, 1))), pg.FiniteHorizon(2))
    with pytest.raises(pg.ModelError, match='"value" baseline'):
        pg.optimal_baseline(problem, np.zeros((S, 1)), RewardToGo())


@pytest.mark.parametrize(
    ("p", "expected"),
    [(0.5, [1466, 590, 590, 546.7, 6.0]), (0.05, [108342, 46030, 71005, 36995, 7.8])],
)
def test_variances_on_the_short_corridor(p, expected):
    problem, theta = pg.examples.short_corridor(), np.log([p, 1 - p])
    familiar = problem.evaluate(theta).q @ [1 - p, p]
    estimators = [*map(RewardToGo, [None, "value", familiar, "optimal"]), ActorCritic("exact")]
    variances = [pg.moments(problem, theta, estimator).variance.sum() for estimator in estimators]
    assert [round(x, 0 if x > 580 else 1) for x in variances] == expected


@pytest.mark.parametrize("criterion", ["discounted", "horizon"])
def test_a_reward_offset_does_not_cancel_the_variance(criterion):
    case = random_case(criterion)
    case = replace(case, R=np.round(case.R * 64) / 64)
    plain, offset = (
        pg.moments(x.problem(), case.theta, RewardToGo("value"))
        for x in (case, replace(case, R=case.R + 2**27))
    )
    assert_close(offset.variance, plain.variance, 1e-6)
    assert_close(offset.mean, plain.mean)


def test_gpomdp_loses_its_bias_as_beta_grows():
    problem, theta = pg.examples.baxter_three_state(), [1, 1, -1, -1]
    size = np.linalg.norm(problem.value_and_grad(theta)[1])
    biases = [
        np.linalg.norm(pg.moments(problem, theta, GPOMDP(beta)).bias) / size
        for beta in (0, 0.9, 0.9999)
    ]
    assert biases[0] == pytest.approx(0.077, abs=5e-4)
    assert biases[0] > biases[1] > 1e-4 > biases[2]


def test_a_variance_without_a_formula_says_so():
    for problem, estimator in [
        (pg.examples.kakade_two_state(), GPOMDP(0.5)),
        (pg.examples.short_corridor(), RewardToGo("batch_mean")),
    ]:
        found = pg.moments(problem, [0, 0], estimator, episodes=2)
        assert "no exact variance" in repr(found)
        with pytest.raises(pg.ModelError, match=f"No exact variance.*{type(estimator).__name__}"):
            found.covariance()


@pytest.mark.parametrize("estimator", [ActionValue("exact"), ActorCritic("exact", 0.5)], ids=repr)
def test_an_exact_critic_has_no_bias_however_large_the_values(estimator):
    problem = pg.Problem(pg.examples.gridworld().mdp, pg.Discounted(1 - 1e-12))
    found = pg.moments(problem, np.zeros((25, 4)), estimator)
    assert np.abs(found.bias).max() < 1e-12 * np.abs(found.mean).max()
