"""Whole agents: a plain one with faults in its collector, and a real library's."""

import gymnasium
import numpy as np
import pytest
from scipy.special import softmax

import fastpg as pg

TARGET = pg.Target.a2c(0.9, lam=0.8)


def collector(envs=1, bug=None):
    rng = np.random.default_rng(0)

    def gradient(make_env, logits, critic):
        pi, total = softmax(logits, 1), np.zeros(logits.shape)
        for env in [make_env() for _ in range(envs)]:
            rows, (seen, _) = [], env.reset(seed=0)
            for _ in range(12):
                action = rng.choice(3, p=pi[seen])
                following, reward, terminated, truncated, _ = env.step(action)
                done = terminated or truncated
                fresh = env.reset()[0] if done else following
                ahead = critic[fresh if bug == "autoreset" else following]
                ahead *= not (done if bug == "merged" else terminated)
                rows.append((seen, action, reward + 0.9 * ahead - critic[seen], done))
                seen = fresh
            advantage = 0.0
            for seen, action, delta, done in reversed(rows):
                advantage = delta + 0.9 * 0.8 * advantage * (not done)
                total[seen] += advantage * (np.eye(3)[action] - pi[seen])
        return total / (1 if bug == "sum" else 12 * envs)

    return gradient


@pytest.mark.parametrize("envs", [1, 3])
def test_a_collector_and_its_faults(envs):
    pg.audit_agent(collector(envs), TARGET).assert_unbiased()
    merged = pg.audit_agent(collector(envs, "merged"), TARGET)
    assert (merged.verdict, merged.nearest.truncation) == ("biased", "terminal")
    assert pg.audit_agent(collector(envs, "autoreset"), TARGET).verdict == "biased"
    summed = pg.audit_agent(collector(envs, "sum"), TARGET)
    assert (summed.verdict, summed.scale) == ("rescaled", pytest.approx(12 * envs))


def vector_collector(masks_resets):
    rng = np.random.default_rng(0)

    def gradient(make_env, logits, critic):
        envs, pi = gymnasium.vector.SyncVectorEnv([make_env] * 3), softmax(logits, 1)
        rows, (seen, _), done = [], envs.reset(seed=1), np.zeros(3, bool)
        for _ in range(16):
            actions = (rng.random((3, 1)) > pi[seen].cumsum(1)).sum(1)
            following, rewards, terminated, truncated, _ = envs.step(actions)
            deltas = rewards + 0.9 * critic[following] * ~terminated - critic[seen]
            rows.append((seen, actions, deltas, terminated | truncated, ~(done & masks_resets)))
            seen, done = following, terminated | truncated
        total, advantages = np.zeros(logits.shape), 0
        for seen, actions, deltas, done, is_real in reversed(rows):
            advantages = (deltas + 0.9 * 0.8 * advantages * ~done) * is_real
            np.add.at(total, seen, advantages[:, None] * (np.eye(3)[actions] - pi[seen]))
        return total / sum(row[-1].sum() for row in rows)

    return gradient


def test_a_vector_environment_spends_a_step_on_each_reset():
    pg.audit_agent(vector_collector(masks_resets=True), TARGET).assert_unbiased()
    report = pg.audit_agent(vector_collector(masks_resets=False), TARGET)
    assert report.verdict == "biased"
    assert "a step after termination" in report.diagnosis


def test_an_agent_that_takes_no_step_is_told_so():
    with pytest.raises(pg.ModelError, match="took no step"):
        pg.audit_agent(lambda _, logits, critic: logits, TARGET)


@pytest.mark.parametrize("envs", [1, 4])
@pytest.mark.parametrize("name", ["A2C", "PPO"])
def test_stable_baselines(name, envs):
    algorithm = getattr(pytest.importorskip("stable_baselines3"), name)
    from checks.agents import MergesFlags, first_update

    target = getattr(pg.Target, name.lower())()
    pg.audit_agent(first_update(algorithm, envs), target).assert_unbiased()
    report = pg.audit_agent(first_update(algorithm, envs, wrap=MergesFlags), target)
    assert (report.verdict, report.nearest.truncation) == ("biased", "terminal")
