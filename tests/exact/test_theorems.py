"""The theory, one statement to a test. ψ = ∇ log π."""

from dataclasses import replace

import numpy as np
import pytest
from reference import POLICIES, assert_close, episodes, random_case

import fastpg as pg
from fastpg.estimators import ActorCritic, RewardToGo, TotalReturn

ONE_CLASS = ["discounted", "episodic", "horizon", "average"]
every_criterion = pytest.mark.parametrize("criterion", ONE_CLASS)
every_policy = pytest.mark.parametrize("policy", POLICIES)


def differences(function, theta, h=1e-5):
    steps = h * np.eye(theta.size).reshape(-1, *theta.shape)
    return np.array([(function(theta + step) - function(theta - step)) / (2 * h) for step in steps])


def weighted_q(case, exact):
    """Σ_t d_t(s)·Q_t(s, a)."""
    if not case.horizon:
        return exact.occupancy[:, None] * exact.q
    flows = case.gamma * np.einsum("sa,sat->st", case.seen @ exact.probabilities, case.P)
    flows[list(case.terminal)] = 0
    return sum(
        (case.start @ np.linalg.matrix_power(flows, t))[:, None] * q for t, q in enumerate(exact.q)
    )


def enumerable(criterion, policy):
    """A case whose episodes can all be listed: without a horizon, they only move forward."""
    case = random_case("horizon", policy, seed=1, A=2)
    if criterion != "horizon":
        P = case.P * (np.arange(4) > np.arange(4)[:, None, None]) + np.eye(4)[3] * 1e-3
        case = replace(
            case,
            P=P / P.sum(2, keepdims=True),
            horizon=0,
            gamma=0.9 if criterion == "discounted" else 1,
        )
    return case


@every_criterion
@every_policy
def test_the_gradient_is_the_occupancy_times_grad_pi_times_q(criterion, policy):
    case = random_case(criterion, policy)
    problem, (pi, psi) = case.problem(), case.policy()
    exact = problem.evaluate(case.theta)
    theorem = np.einsum("sa,so,oa,oak->k", weighted_q(case, exact), case.seen, pi, psi)
    assert_close(theorem, differences(problem.objective, case.theta), 1e-8)
    assert_close(theorem, exact.gradient.ravel())


def test_the_normalised_distribution_needs_the_constant_sum_of_d():
    case = random_case("episodic")
    exact = case.problem().evaluate(case.theta)
    steps = pg.Problem(
        pg.MDP(case.P, np.ones((4, 3)), case.start, terminal=[3]), case.criterion
    ).objective(case.theta)
    terms = exact.probabilities * exact.advantage
    assert_close(steps * exact.state_distribution[:, None] * terms, exact.gradient)
    # At γ < 1, undiscounted shares of time give another direction.
    discounted = replace(case, gamma=0.3).problem().evaluate(case.theta)
    wrong = (exact.occupancy[:, None] * discounted.probabilities * discounted.advantage).ravel()
    right = discounted.gradient.ravel()
    assert wrong @ right < 0.999 * np.linalg.norm(wrong) * np.linalg.norm(right)


@every_criterion
@every_policy
def test_the_objective_is_the_occupancy_times_the_reward(criterion, policy):
    case = random_case(criterion, policy)
    exact = case.problem().evaluate(case.theta)
    mass = exact.occupancy[:, None] * (case.seen @ exact.probabilities)
    assert exact.objective == pytest.approx(np.sum(mass * (case.P * case.R).sum(2)))


@pytest.mark.parametrize("criterion", ONE_CLASS[:3])
@every_policy
def test_sums_over_every_trajectory(criterion, policy):
    case = enumerable(criterion, policy)
    exact, (pi, psi) = case.problem().evaluate(case.theta), case.policy()
    objective = late = total = to_go = 0
    for chance, steps in episodes(case):
        rewards = np.array([case.gamma**t * step[3] for t, step in enumerate(steps)])
        scores = np.array([psi[o, a] for _, o, a, _, _ in steps]).reshape(len(steps), psi.shape[2])
        objective += chance * rewards.sum()
        late += chance * rewards @ np.arange(1, len(steps) + 1)
        total += chance * scores.sum(0) * rewards.sum()
        to_go += chance * np.cumsum(rewards[::-1])[::-1] @ scores
    assert objective == pytest.approx(exact.objective)
    assert late == pytest.approx(np.sum(weighted_q(case, exact) * (case.seen @ pi)))  # not J
    assert_close(total, exact.gradient.ravel())
    assert_close(to_go, exact.gradient.ravel())


@every_policy
def test_average_reward_over_every_short_run(policy):
    """From the stationary distribution, E[ψ_0·(Σ (r_t − J) + v(s_T))] is the gradient."""
    case = random_case("average", policy, S=3, A=2)
    exact, (_, psi) = case.problem().evaluate(case.theta), case.policy()
    objective = gradient = 0
    for chance, steps in episodes(replace(case, start=exact.occupancy), 2):
        paid = sum(step[3] for step in steps)
        objective += chance * paid / 2
        gradient += (
            chance * psi[steps[0][1:3]] * (paid - 2 * exact.objective + exact.v[steps[-1][4]])
        )
    assert objective == pytest.approx(exact.objective)
    assert_close(gradient, exact.gradient.ravel())


def test_a_critic_that_bootstraps_on_observations_is_biased():
    case = random_case("discounted", "aliased")
    problem = case.problem()
    exact = problem.evaluate(case.theta)
    by_observation = (exact.occupancy * exact.v) @ case.seen / (exact.occupancy @ case.seen)
    aliased = pg.moments(problem, case.theta, ActorCritic(case.seen @ by_observation))
    assert np.abs(aliased.bias).max() > 1e-3
    assert np.abs(pg.moments(problem, case.theta, ActorCritic("exact")).bias).max() < 1e-14


def test_dropping_gamma_t_gives_a_field_that_is_no_gradient():
    case = replace(random_case("episodic", "linear"), gamma=0.5)
    problem = case.problem()
    for discounted in (True, False):
        estimator = RewardToGo(discount_scores=discounted)
        jacobian = differences(
            lambda theta, e=estimator: pg.moments(problem, theta, e).mean, case.theta
        )
        assert (np.abs(jacobian - jacobian.T).max() < 1e-8) == discounted


@pytest.mark.parametrize("estimator", [RewardToGo, TotalReturn])
def test_a_baseline_adds_no_bias_unless_it_holds_the_episodes_own_return(estimator):
    case = enumerable("horizon", "linear")
    problem = replace(case, horizon=2).problem()
    gradient = problem.value_and_grad(case.theta)[1]
    for baseline, factor in [(np.arange(4.0), 1), ("leave_one_out", 1), ("batch_mean", 1 / 2)]:
        assert_close(
            pg.moments(problem, case.theta, estimator(baseline), episodes=2).mean, factor * gradient
        )
    # The same over every pair of episodes, from one start state.
    case = replace(
        case, horizon=2, start=np.eye(4)[0], P=np.eye(4)[[[1, 3], [2, 0], [0, 0], [3, 3]]]
    )
    paths, gradient = (
        [x for x in episodes(case) if x[0]],
        case.problem().value_and_grad(case.theta)[1],
    )
    for baseline, factor in [("leave_one_out", 1), ("batch_mean", 1 / 2)]:
        mean = 0
        for p, one in paths:
            for q, other in paths:
                columns = [
                    [[step[i] for step in steps] for steps in (one, other)] for i in (1, 2, 3)
                ]
                pair = pg.Trajectories.from_episodes(*columns)
                mean += (
                    p
                    * q
                    * estimator(baseline).gradient(
                        pg.LinearSoftmax(case.features), case.theta, pair, gamma=0.9
                    )
                )
        assert_close(mean, factor * gradient)


@every_policy
def test_the_best_baseline_for_total_return_weighs_by_squared_scores(policy):
    case = enumerable("horizon", policy)
    psi, top, bottom = case.policy()[1], 0, 0
    for chance, steps in episodes(case):
        weight = chance * np.sum(sum(psi[o, a] for _, o, a, _, _ in steps) ** 2)
        top, bottom = (
            top + weight * sum(0.9**t * step[3] for t, step in enumerate(steps)),
            bottom + weight,
        )
    assert pg.optimal_baseline(case.problem(), case.theta, TotalReturn()) == pytest.approx(
        top / bottom, rel=1e-10
    )


def test_reward_to_go_does_not_always_lower_the_variance():
    mdp = pg.MDP(
        np.eye(3)[[[1, 1], [2, 2], [2, 2]]], [[-10, -10], [10, 11], [0, 0]], 0, terminal=[2]
    )
    problem = pg.Problem(mdp, pg.Discounted(1))
    total, to_go = (
        pg.moments(problem, np.zeros((3, 2)), e).variance[1].sum()
        for e in (TotalReturn(), RewardToGo())
    )
    assert (total, to_go) == pytest.approx((0.125, 55.125))


@pytest.mark.parametrize("criterion", ["discounted", "episodic", "average"])
def test_theorem_2_needs_both_of_its_conditions(criterion):
    case = random_case(criterion, "linear")
    exact, (pi, psi) = case.problem().evaluate(case.theta), case.policy()
    mass = exact.occupancy[:, None] * pi

    def through_a_critic(features, weights):
        root = np.sqrt(weights).reshape(-1, 1)
        w = np.linalg.lstsq(
            root * features.reshape(-1, 3), root[:, 0] * exact.q.ravel(), rcond=None
        )[0]
        return w, np.einsum("sa,sak,sa->k", mass, psi, features @ w)

    w, gradient = through_a_critic(psi, mass)
    assert_close(gradient, exact.gradient)
    assert np.abs(psi @ w - exact.advantage).max() > 0.05  # though f is not near Q
    assert_close(pg.compatible_critic(exact).weights, w)
    assert_close(pg.natural_gradient(exact), w)
    for features, weights in [(case.features, mass), (psi, np.ones_like(mass))]:
        assert np.abs(through_a_critic(features, weights)[1] - exact.gradient).max() > 1e-3


@every_criterion
def test_theorem_3_drives_the_gradient_to_zero(criterion):
    case = random_case(criterion, "linear", entropy=0.3)
    problem, theta, objectives = case.problem(), case.theta, []
    for k in range(1500):
        exact = problem.evaluate(theta)
        objectives.append(exact.objective)
        theta = theta + 2 / (k + 10) ** 0.3 * pg.compatible_critic(exact).gradient
    assert np.abs(exact.gradient).max() < 1e-6
    assert np.ptp(objectives[-100:]) < 1e-9 < objectives[-1] - objectives[0]
